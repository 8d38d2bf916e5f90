FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target,sharing=locked \
    cargo build --locked --release && cp target/release/shoal /shoal

# glibc and libgcc, which is all that shoal links to. There is no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /shoal /usr/local/bin/shoal
COPY LICENSE /usr/share/doc/shoal/
# By number, so that a kubelet can check runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/shoal"]
