# One image serves every test server. scripts/build-image builds it, or its like without a registry.
FROM debian:bookworm-slim
COPY packages.txt /
# Java's package fails to install without the folder for manual pages.
RUN mkdir -p /usr/share/man/man1 \
 && apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(cat /packages.txt) \
 && apt-get clean
# etcd 3.4 does not start on ARM without this.
ENV ETCD_UNSUPPORTED_ARCH=arm64
VOLUME /srv
WORKDIR /srv
