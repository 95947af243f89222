# The CPU server. The wheel holds every kernel set of its architecture, and picks one at start.
#
#   docker build -t ferrule .
#   docker run -p 127.0.0.1:30000:30000 -v ferrule-cache:/home/ferrule/.cache ferrule MODEL

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY . .
RUN python -m venv /opt/ferrule && /opt/ferrule/bin/pip install --no-cache-dir '.[vision]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/ferrule /opt/ferrule
ENV PATH=/opt/ferrule/bin:$PATH
# A new volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 ferrule && install -d -o ferrule /home/ferrule/.cache
USER ferrule
WORKDIR /home/ferrule
EXPOSE 30000
# Who can reach it is decided by `docker run -p`.
ENTRYPOINT ["ferrule", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
