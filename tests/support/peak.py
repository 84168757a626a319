"""Runs the command in its arguments, and then prints the most memory that it held.

A child's peak starts at its parent's, so the parent must be a small process like this one.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    print("peak MiB:", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
