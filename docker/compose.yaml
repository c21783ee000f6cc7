# Ray, MLflow, PostgreSQL and an object store on one machine. Run make-env.sh first; see docs/guides/deployment.md.
name: tabjepa

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run docker/make-env.sh}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run docker/make-env.sh}
  AWS_EC2_METADATA_DISABLED: "true"

x-s3: &s3
  <<: *keys
  AWS_ENDPOINT_URL: http://object-store:8333
  AWS_REGION: us-east-1

x-node-environment: &node-environment
  <<: *s3
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run docker/make-env.sh}
  RAY_HEAD_HOST: ray-head

x-service: &service
  init: true
  restart: unless-stopped

x-tabjepa: &tabjepa
  <<: *service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      DEVICE: ${DEVICE:-cuda}
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 2m

services:
  postgres:
    <<: *service
    image: postgres:15-bookworm
    user: postgres
    entrypoint: [/scripts/start-postgres.sh, /var/lib/postgresql/data]
    environment:
      LISTEN_HOST: 0.0.0.0
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env.sh}
    volumes:
      - ./scripts:/scripts:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]

  object-store:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    entrypoint: [/scripts/start-object-store.sh, /data]
    environment:
      <<: *keys
      LISTEN_HOST: 0.0.0.0
    ports:
      - 127.0.0.1:${S3_PORT:-8333}:8333
    volumes:
      - ./scripts:/scripts:ro
      - objects:/data
    healthcheck:
      <<: *health
      # The gateway, and the bucket that is created last.
      test:
        - CMD-SHELL
        - wget -q -O /dev/null http://127.0.0.1:8333/healthz && wget -q -O /dev/null http://127.0.0.1:8336/buckets/mlflow/

  mlflow:
    <<: *tabjepa
    command: [docker/scripts/start-mlflow.sh]
    environment:
      <<: *s3
      LISTEN_HOST: 0.0.0.0
      POSTGRES_HOST: postgres
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env.sh}
    ports:
      - 127.0.0.1:${MLFLOW_PORT:-5000}:5000
    depends_on:
      postgres: {condition: service_healthy}
      object-store: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:5000/health"]

  ray-head:
    <<: *tabjepa
    # No CPUs, so that training cannot starve the driver or Ray itself.
    command: [docker/scripts/start-ray.sh, head, --num-cpus=0, --num-gpus=0, --object-store-memory=536870912]
    shm_size: 1gb
    environment:
      <<: *node-environment
      LISTEN_HOST: 0.0.0.0
      MLFLOW_TRACKING_URI: http://mlflow:5000
    ports:
      - 127.0.0.1:${RAY_DASHBOARD_PORT:-8265}:8265
    depends_on:
      object-store: {condition: service_healthy}
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]

  ray-worker:
    <<: *tabjepa
    # Without --num-cpus, every container would declare all of the machine's cores.
    command:
      - docker/scripts/start-ray.sh
      - worker
      - --num-cpus=${WORKER_CPUS:-2}
      - --object-store-memory=1073741824
    shm_size: 2gb
    environment: *node-environment
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      ray-head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:52365/api/local_raylet_healthz"]

volumes:
  postgres:
  objects:
