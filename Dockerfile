# docker build -t secateur .                             for CPUs
# docker build -t secateur:cuda --build-arg TORCH=cu130 .    for NVIDIA GPUs
# torch's CUDA wheels bring their own libraries, so both builds share one base image.

FROM python:3.11-slim-bookworm AS build
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/secateur/bin:$PATH
# In a layer of its own, which a change to the source does not rebuild.
RUN python -m venv /opt/secateur \
    && pip install --index-url "https://download.pytorch.org/whl/${TORCH}" \
        "torch>=2.14,<2.15" "torchvision>=0.29,<0.30"
COPY . /source
# The two builds of ONNX Runtime share their files, so one has to make way for the other.
RUN pip install /source \
    && case "$TORCH" in cu*) pip uninstall --yes onnxruntime && pip install onnxruntime-gpu ;; esac

FROM mambaorg/micromamba:2 AS llama
USER root
RUN micromamba create --yes --prefix /opt/llama --channel conda-forge 'llama.cpp=*=cpu*'

FROM python:3.11-slim-bookworm
COPY --from=llama /opt/llama /opt/llama
RUN ln --symbolic /opt/llama/bin/llama-server /usr/local/bin/
RUN useradd --uid 10001 --create-home --home-dir /var/lib/secateur secateur
COPY --from=build /opt/secateur /opt/secateur
ENV PATH=/opt/secateur/bin:$PATH SECATEUR_HOME=/var/lib/secateur
# torch would hand some CUDA operators to Triton, which needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 10001
WORKDIR /var/lib/secateur
VOLUME /var/lib/secateur
EXPOSE 8000
ENTRYPOINT ["secateur"]
CMD ["serve", "--host", "0.0.0.0"]
