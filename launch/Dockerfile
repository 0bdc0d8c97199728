# The engine, for an NVIDIA GPU. The host needs the NVIDIA Container Toolkit, and a driver for CUDA 13.
# Set VLA_API_KEY and VLA_OPERATOR_KEY to two different secrets (see docs/fleet.md). Then, from the project's root:
#   docker build -f launch/Dockerfile -t vla-engine .
#   launch/vla keys lab left-arm right-arm
#   sudo cp -r lab/engine /srv/vla-keys && sudo chown -R 10001 /srv/vla-keys
#   docker run -d --gpus all --restart on-failure:5 -p 5570:5570 -p 127.0.0.1:8000:8000 \
#       -e VLA_API_KEY -e VLA_OPERATOR_KEY -v /srv/vla-keys:/keys:ro -v vla-cache:/cache -v vla-logs:/logs \
#       vla-engine --policy owner/checkpoint --device cuda
# `--device cuda` makes a missing GPU an error. Docker does not restart a container whose health check fails.

# torch's wheels bring the CUDA libraries, and `docker run --gpus` brings the driver, so the base needs neither.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with a C compiler when the engine starts.
# Debian keeps only the newest build of a package, so a pinned version would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15 \
    && useradd --uid 10001 --user-group --create-home vla \
    && install --directory --owner vla --group vla /cache /keys /logs

# Unlike pip, uv keeps to the tested versions in pyproject.toml. The dependencies are gigabytes, so they have a layer
# of their own, which a change to the source leaves alone.
ENV UV_PROJECT_ENVIRONMENT=/opt/vla
WORKDIR /src
COPY pyproject.toml ./
RUN uv sync --no-cache --no-dev --extra engine --extra lerobot-serve --no-install-project
COPY . .
RUN uv sync --no-cache --no-dev --extra engine --extra lerobot-serve --no-editable

ENV PATH=/opt/vla/bin:$PATH \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    XDG_CACHE_HOME=/cache
USER 10001:10001
WORKDIR /home/vla
VOLUME ["/cache", "/keys", "/logs"]
EXPOSE 5570 8000

# /health gives 503 while the engine loads, which may include a download, and when a policy hangs.
HEALTHCHECK --interval=15s --timeout=10s --start-period=15m --retries=3 \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

# The arguments of `docker run` are added to these.
ENTRYPOINT ["vla", "serve", "--bind", "0.0.0.0:5570", "--http", "0.0.0.0:8000", "--keys", "/keys", "--event-log", "/logs/engine.jsonl"]
