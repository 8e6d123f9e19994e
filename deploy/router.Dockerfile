# This image has not been built: see docs/replicas.md.

FROM python:3.12-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 1000
ENTRYPOINT ["vllm-router"]
