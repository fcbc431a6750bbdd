# docs/deployment.md says how to start this.
name: evoprune

x-evoprune: &evoprune
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    database: {condition: service_healthy}
    store: {condition: service_healthy}
  environment:
    EVOPRUNE_DATABASE_URL: postgresql://evoprune:${DATABASE_PASSWORD:-evoprune}@database:5432/evoprune
    EVOPRUNE_STORE_URL: s3://evoprune
    EVOPRUNE_ALLOW_CODE: ${EVOPRUNE_ALLOW_CODE:-false}  # for the API and the scheduler alike
    AWS_ENDPOINT_URL: http://store:8333
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: evoprune
    AWS_SECRET_ACCESS_KEY: ${STORE_PASSWORD:-evoprune}
    # These are passed on from your shell or a .env file, where they are set.
    EVOPRUNE_LOG_FORMAT:
    EVOPRUNE_SHARE_HUB_LOGIN:
    EVOPRUNE_JOB_VARIABLES:
    EVOPRUNE_SANDBOX:
    EVOPRUNE_SANDBOX_READ:
    EVOPRUNE_SANDBOX_WRITE:
    EVOPRUNE_SANDBOX_PORTS:
    EVOPRUNE_WEBHOOK_HOSTS:
    EVOPRUNE_EXPIRE_DAYS:
    EVOPRUNE_TURN_SECONDS:
    EVOPRUNE_LEASE_SECONDS:
    EVOPRUNE_PROGRESS_SECONDS:
    EVOPRUNE_MAX_ATTEMPTS:
    EVOPRUNE_RETRY_SECONDS:
    EVOPRUNE_ORPHAN_SECONDS:
    EVOPRUNE_MAX_UPLOAD_BYTES:
    EVOPRUNE_MAX_UNPACKED_BYTES:
    EVOPRUNE_MAX_MODEL_BYTES:
    EVOPRUNE_MAX_RESULT_BYTES:
    EVOPRUNE_MAX_REPORT_BYTES:
    EVOPRUNE_MAX_JSON_BYTES:
    EVOPRUNE_MAX_JSON_DEPTH:
    EVOPRUNE_MAX_POPULATION:
    EVOPRUNE_MAX_GENERATIONS:
    EVOPRUNE_MAX_JOB_MEMORY_BYTES:
    EVOPRUNE_MAX_JOB_SECONDS:
    EVOPRUNE_MAX_CHECK_SECONDS:
    EVOPRUNE_MAX_QUEUED_JOBS:
    EVOPRUNE_MAX_DEVICES:
    EVOPRUNE_MAX_STORED_BYTES:
    EVOPRUNE_RAY_ADDRESS:
    EVOPRUNE_RAY_GPUS:
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:

services:
  api:
    <<: *evoprune
    command: [serve, --no-scheduler, --host, 0.0.0.0, --port, "8000"]
    ports: ["${EVOPRUNE_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]

  scheduler:
    <<: *evoprune
    command: [scheduler]
    mem_limit: ${SCHEDULER_MEMORY:-0}  # 0 is no limit
    cpus: ${SCHEDULER_CPUS:-0}
    volumes:
      - scheduler-home:/home/evoprune/.evoprune  # with the owners' hub caches
      - scheduler-cache:/home/evoprune/.cache  # with the shared one

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: evoprune
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:-evoprune}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, evoprune]
      interval: 2s
      retries: 30

  store:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false, -master.peers=none,
              -master.volumeSizeLimitMB=1024, -volume.max=0, -filer, -s3, -s3.ip.bind=0.0.0.0, -s3.port=8333,
              -s3.port.iceberg=0, -s3.config=/etc/s3.json]
    configs: [{source: s3, target: /etc/s3.json}]
    volumes: [store:/data]
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 30

configs:
  s3:
    content: |
      {"identities": [{"name": "evoprune", "actions": ["Admin", "Read", "Write", "List"],
        "credentials": [{"accessKey": "evoprune", "secretKey": "${STORE_PASSWORD:-evoprune}"}]}]}

volumes:
  database:
  store:
  scheduler-home:
  scheduler-cache:
