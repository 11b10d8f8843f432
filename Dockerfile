# Two images, each from source or from a signed release. docs/reference/install.md says how to use them.
#
#   docker build .                   the binary alone, on scratch
#   docker build --target worker .   with Git and Node, for CI and for agents
#   docker build --build-arg BINARY=release --build-arg RELEASE_KEY=RW… .   from the files in dist/

ARG BINARY
ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG TOOLS_IMAGE=debian:bookworm-slim
ARG NODE_IMAGE=node:22-bookworm-slim

FROM ${RUST_IMAGE} AS source
RUN command -v musl-gcc || { apt-get update && apt-get install --yes --no-install-recommends musl-tools; }
RUN target="$(uname -m)-unknown-linux-musl" \
    && { test -d "$(rustc --print target-libdir --target "$target")" || rustup target add "$target"; }
WORKDIR /src
COPY . .
RUN target="$(uname -m)-unknown-linux-musl" \
    && cargo build --locked --profile dist --target "$target" \
    && "target/$target/dist/cyborgy" self stage /out/usr/local \
    && sh packaging/image-root.sh /out

# Docker's legacy builder runs every stage, so this one does nothing unless it is chosen. For the same
# reason it cannot copy `dist` by name, as that may not exist.
FROM ${TOOLS_IMAGE} AS release
ARG BINARY
RUN test "$BINARY" != release || command -v minisign \
    || { apt-get update && apt-get install --yes --no-install-recommends minisign; }
ARG RELEASE_KEY
COPY . /context
RUN test "$BINARY" != release || { \
    sh /context/packaging/install.sh --from /context/dist --key "$RELEASE_KEY" --prefix /verified \
    && mkdir -p /out/usr/local \
    && cp -a /verified/lib/cyborgy/current/. /out/usr/local \
    && sh /context/packaging/image-root.sh /out; }

# The default stands here because Buildah 1.28 overlooks an ARG's when it picks the stages to build.
FROM ${BINARY:-source} AS root

FROM ${NODE_IMAGE} AS worker
RUN command -v git || { \
    apt-get update && apt-get install --yes --no-install-recommends ca-certificates git openssh-client \
    && rm -rf /var/lib/apt/lists/*; }
# npm packages, as in "@anthropic-ai/claude-code @openai/codex"
ARG AGENTS=""
RUN test -z "$AGENTS" || { npm install --global $AGENTS && npm cache clean --force; }
COPY --from=root /out/usr/local /usr/local
RUN useradd --uid 65532 --no-create-home --home-dir /home/cyborgy cyborgy \
    && install -d -m 1777 /home/cyborgy /work
# So that `npm install --global` also works without root.
ENV HOME=/home/cyborgy NPM_CONFIG_PREFIX=/home/cyborgy/.local PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/cyborgy/.local/bin
USER 65532
WORKDIR /work
# CI systems start a shell of their own.
ENTRYPOINT []
CMD ["cyborgy", "--help"]

# The TLS roots are inside the binary.
FROM scratch AS minimal
COPY --from=root /out /
ENV HOME=/home/cyborgy PATH=/usr/local/bin
USER 65532:65532
WORKDIR /work
ENTRYPOINT ["/usr/local/bin/cyborgy"]
