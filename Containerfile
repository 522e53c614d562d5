# The image for `launch kubernetes`. From a checkout of Stagger:
#
#     docker build --file Containerfile --tag IMAGE .
#
# PyTorch's wheel brings CUDA's libraries, and a GPU's node brings the driver. Add the packages that your rewards need.
FROM docker.io/library/rust:1-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3 python3-dev python3-venv
WORKDIR /source
COPY . .
RUN scripts/wheel

FROM docker.io/library/python:3.11-slim-bookworm
COPY --from=build /source/target/wheels /wheels
RUN pip install --no-cache-dir /wheels/stagger-*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["launch", "doctor"]
