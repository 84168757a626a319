# UNTESTED: this image has never been built or run. See docs/deploy.md.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends dpkg-dev file
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md dev ./
COPY cmake cmake
COPY deploy deploy
COPY docs docs
COPY src src
# The build sees no card, so they must be named.
ARG CUDAARCHS="75;80;86;89;90a;120;90-virtual"
RUN ./dev build && cpack --config build/CPackConfig.cmake

# CUDA's runtime is linked in, and NVIDIA's container toolkit brings the driver.
FROM ubuntu:24.04
RUN --mount=from=build,source=/source/build,target=/build \
    apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates /build/lockstep_*.deb && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --system --create-home --home-dir /data lockstep
USER lockstep
VOLUME /data
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LOCKSTEP_HOST=0.0.0.0
EXPOSE 8080
ENTRYPOINT ["lockstep", "serve"]
