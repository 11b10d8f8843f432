# A Cyborgy server on PostgreSQL, on the host's loopback, for a reverse proxy that adds TLS.
# docs/reference/server.md has the steps.

name: cyborgy

services:
  server:
    build:
      context: ..
      target: minimal
    command: [serve, --listen, "0.0.0.0:7420", --public-url, "${PUBLIC_URL:?set it to the https address of your proxy}"]
    environment:
      CYBORGY_DATABASE_URL: postgres://cyborgy@database/cyborgy
      PGPASSWORD: &password ${DATABASE_PASSWORD:?choose a password for the database}
    ports: ["127.0.0.1:7420:7420"]
    depends_on:
      database:
        condition: service_healthy
    read_only: true
    tmpfs: ["/home/cyborgy:mode=1777"]
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: cyborgy
      POSTGRES_PASSWORD: *password
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cyborgy]
      interval: 2s
      retries: 30
    volumes: ["data:/var/lib/postgresql/data"]
    restart: unless-stopped

volumes:
  data:
