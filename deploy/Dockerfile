# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t rank-coordinator .
#   docker run -p 8470:8470 -v "$PWD/token:/run/secrets/token:ro" --stop-timeout 100 rank-coordinator
FROM python:3.11-slim

# Triton compiles C, and torch.compile C++, while the model runs. Without the verbs library and its
# drivers, NCCL leaves InfiniBand and RoCE unused and falls back to sockets.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the GPU's driver and nvidia-smi here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

COPY pyproject.toml README.md /src/
COPY coordinator /src/coordinator
RUN pip install --no-cache-dir /src \
    && useradd --uid 10001 --create-home coordinator

# Replace these with your own configuration, worker or script.
WORKDIR /app
COPY deploy/service.toml deploy/example_worker.py deploy/example_train.py ./

# By number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 8470
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["coordinator"]
# "::" is every address, IPv6 and IPv4.
CMD ["serve", "service.toml", "--host", "::", "--token-file", "/run/secrets/token", "--json-logs"]
