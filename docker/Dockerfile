# Three images, chosen with --target: builder, tensorrt and cpu. Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t s1rt:cpu .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/s1rt/bin:$PATH \
    S1RT_CACHE=/cache
# Anyone may write to the cache, so that `--user` works with any id.
RUN useradd --no-log-init --uid 10001 s1rt && install -d -m 1777 /cache


# This image has a C compiler, for the CPU's kernels. Only the installed packages are taken from it.
FROM python:3.11-bookworm AS source
ENV PATH=/opt/s1rt/bin:$PATH \
    PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY . .
RUN python -m venv /opt/s1rt

FROM source AS builder-packages
# Exporting runs on the CPU, and PyPI's torch would bring gigabytes of CUDA libraries.
# [export] and [verify] bring Triton, which compiles the kernels. The serving images only launch them.
RUN pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install -c constraints.txt '.[cpu,rtx,export,verify]'

FROM source AS tensorrt-packages
RUN pip install -c constraints.txt '.[rtx,serve,s3,http]'

FROM source AS cpu-packages
RUN pip install -c constraints.txt '.[cpu,serve,s3,http]'


FROM base AS builder
COPY --from=builder-packages /opt/s1rt /opt/s1rt
ENV HOME=/cache \
    USER=s1rt
USER 10001
WORKDIR /work
ENTRYPOINT ["s1rt"]
CMD ["--help"]


FROM base AS server
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]

FROM server AS tensorrt
COPY --from=tensorrt-packages /opt/s1rt /opt/s1rt
# The NVIDIA Container Toolkit brings the host's driver; the wheels bring the rest.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["s1rt", "serve", "/bundle", "--backend", "tensorrt", "--host", "0.0.0.0", "--port", "8000"]

FROM server AS cpu
COPY --from=cpu-packages /opt/s1rt /opt/s1rt
ENTRYPOINT ["s1rt", "serve", "/bundle", "--backend", "cpu", "--host", "0.0.0.0", "--port", "8000"]
