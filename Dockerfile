# zeroloop's packages on NVIDIA's PyTorch image, for x86-64 and aarch64. docs/nodes.md says how to run it.
ARG BASE=nvcr.io/nvidia/pytorch:25.12-py3
FROM ${BASE}

# Everything goes into the image's own Python, with pip, and nothing under /workspace, which a mount would hide.
COPY . /opt/zeroloop
WORKDIR /opt/zeroloop

# The image's torch and torchvision are built for its CUDA, so they are pinned as they are. Its own pins of other
# packages (PIP_CONSTRAINT) would hold ours back. Its torchao is older than PEFT wants, and nothing here uses it.
RUN grep -v '^torch' constraints.txt > pins.txt \
    && python -m pip list --format=freeze | grep -E '^torch(vision)?==' >> pins.txt \
    && python -m pip uninstall -y torchao \
    && PIP_CONSTRAINT='' python -m pip install --no-cache-dir -c pins.txt '.[images,kernels,monitors,plots]'

# Only 4-bit training needs it, and it has no build for some pairs of CUDA and processor.
RUN PIP_CONSTRAINT='' python -m pip install --no-cache-dir -c pins.txt bitsandbytes \
    || echo 'bitsandbytes is left out, so quantization_bit will not work in this image.'

# With `docker run --user`, what the run writes belongs to you. That user has no name and no home in the image, and
# torch and Triton want both.
ENV USER=zeroloop HOME=/tmp HF_HOME=/workspace/.cache/huggingface ZEROLOOP_CACHE=/workspace/.cache/zeroloop
WORKDIR /workspace
CMD ["bash", "launch.sh", "start"]
