# echo "POSTGRES_PASSWORD=$(openssl rand -hex 16)" > .env
# docker compose run --rm api keys create
# docker compose up -d                  (add --profile gpu before `up` for a GPU worker)

name: secateur

x-secateur: &secateur
  image: secateur
  build: .
  init: true # reaps what a killed job leaves
  restart: unless-stopped
  stop_grace_period: 45s # jobs save their state on SIGTERM
  environment:
    SECATEUR_DATABASE_URL: postgresql://secateur:${POSTGRES_PASSWORD:?put one in .env}@postgres:5432/secateur
    SECATEUR_BROKER_URL: redis://redis:6379/0
    # One machine, so the containers share a volume. Across machines, write s3://BUCKET here.
    SECATEUR_STORAGE_URL: file:///var/lib/secateur/blobs
  volumes:
    - home:/var/lib/secateur
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

x-worker: &worker
  <<: *secateur
  command: [worker]
  shm_size: 2gb # loader processes pass batches through shared memory
  healthcheck:
    test: [CMD, secateur, worker, --check]
    interval: 60s
    timeout: 30s
    start_period: 30s

services:
  api:
    <<: *secateur
    command: [serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${SECATEUR_PUBLISH:-127.0.0.1:8000}:8000
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/readyz', timeout=10, trust_env=False).raise_for_status()"]
      interval: 15s
      timeout: 15s
      start_period: 30s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: secateur:cuda
    build:
      context: .
      args: { TORCH: cu130 }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: secateur
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put one in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, secateur]
      interval: 5s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds only wake-ups, which the API sends again
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  home:
  postgres:
