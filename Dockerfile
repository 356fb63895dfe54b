# An image with roi on the PATH, and the stock programs that show it working:
#
#   docker build -t roi . && docker run --rm roi
ARG BASE=debian:12-slim

FROM $BASE AS build
COPY scripts/install-deps /roi/scripts/
RUN /roi/scripts/install-deps package
COPY . /roi
RUN make -C /roi package

FROM $BASE
COPY --from=build /roi/build/roi_*.deb /tmp/
RUN apt-get update && \
	apt-get install -y --no-install-recommends /tmp/roi_*.deb ibverbs-utils rdmacm-utils && \
	rm -rf /tmp/roi_*.deb /var/lib/apt/lists/*
CMD ["roi", "doctor"]
