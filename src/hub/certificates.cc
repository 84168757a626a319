#include "hub/certificates.h"

#include <curl/curl.h>
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>

namespace lockstep::hub {

const char* certificate_file() {
  const char* chosen = std::getenv("SSL_CERT_FILE");
  if (chosen && *chosen) return chosen;
  const char* built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
  for (const char* path : {built_in,
                           "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Arch
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora, RHEL
                           "/etc/ssl/ca-bundle.pem"}) {                          // SUSE
    if (path && access(path, R_OK) == 0) return path;
  }
  return built_in;
}

}  // namespace lockstep::hub
