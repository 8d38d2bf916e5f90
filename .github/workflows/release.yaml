# A tag such as v0.1.0 publishes an archive and an image for each architecture, and the chart.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Compare the tag with the versions in the source
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" helm/Chart.yaml
          grep -Fx "appVersion: $version" helm/Chart.yaml
          grep -F "image: shoal:$version" deploy/static-pod.yaml
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: .ci/run

  build:
    needs: check
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag shoal --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Pack the image's own binary, and run its demo away from the checkout
        run: |
          docker cp "$(docker create shoal):/usr/local/bin/shoal" "$RUNNER_TEMP/built"
          tar -xzf "$(deploy/archive.sh "$RUNNER_TEMP/built" dist)" -C "$RUNNER_TEMP"
          cd "$RUNNER_TEMP"
          shoal-*/shoal demo --exit
          docker run --rm --read-only shoal --version
      - name: Push the image
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker tag shoal "$image"
          docker push "$image"
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.arch }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: archive-*
          merge-multiple: true
          path: dist
      - name: Join the images under one tag
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Package the chart, with that image as its default
        run: |
          sed -i "s|^  repository: shoal$|  repository: ghcr.io/${GITHUB_REPOSITORY,,}|" helm/values.yaml
          helm package helm --destination dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
