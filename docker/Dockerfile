# From the repository's root:
#   docker build -f docker/Dockerfile -t tabjepa:cuda .
#   docker build -f docker/Dockerfile -t tabjepa:cpu --build-arg DEVICE=cpu --build-arg TORCH_INDEX_URL=... .
FROM python:3.14-slim-trixie

# g++ is for GPU kernels that torch compiles as it runs, wget for health checks, and the rest for `ray up`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget openssh-client procps rsync \
    && rm -rf /var/lib/apt/lists/*

ARG DEVICE=cuda
ARG TORCH_INDEX_URL=
ARG TORCH_VERSION=2.16.0
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/tabjepa

# Libraries come before the source, so that editing it does not download them again.
COPY pyproject.toml ./
COPY docker/scripts/install-libraries.sh docker/scripts/
RUN docker/scripts/install-libraries.sh

COPY README.md ./
COPY tabjepa tabjepa
RUN pip install --no-deps --editable .
COPY jobs jobs
COPY docker/scripts docker/scripts

# KubeRay generates its `ray start` command, so these and the bootstrap file replace quiet.sh there.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    DO_NOT_TRACK=true \
    MLFLOW_MODEL_CATALOG_URI=""

# The launcher mounts the token in ~/.ray, and Docker would create that directory with root as its owner.
RUN useradd --create-home --uid 1000 tabjepa \
    && mkdir --mode=700 /home/tabjepa/.ray \
    && echo '{}' > /home/tabjepa/ray_bootstrap_config.yaml \
    && chown --recursive tabjepa: /home/tabjepa

ENV HOME=/home/tabjepa RAY_AUTH_MODE=token PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
CMD ["tabjepa", "--help"]
