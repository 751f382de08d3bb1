# Any Debian or Ubuntu image with Python 3.11 or newer can be the base.
ARG DTND_BASE_IMAGE=python:3.12.11-slim-bookworm
FROM ${DTND_BASE_IMAGE}

COPY compose/install.sh compose/requirements.txt /opt/dtnd/
RUN if ! (command -v tc && test -e /etc/protocols); then \
        apt-get update && apt-get install --yes --no-install-recommends iproute2 netbase \
        && rm -r /var/lib/apt/lists/*; \
    fi \
    && sh /opt/dtnd/install.sh \
    && groupadd --gid 1113 dtnd && useradd --uid 1113 --gid dtnd --home-dir /state dtnd \
    && install --directory --owner dtnd --group dtnd --mode 700 /state

# The glob pattern makes the directory of the user's plug-ins optional.
COPY compose/container.sh compose/module[s] /opt/dtnd/lib/
COPY dtnd /opt/dtnd/lib/dtnd
# `dtnd deploy compose` reads these from inside the package, where a wheel has them.
COPY compose/Dockerfile compose/*.sh compose/requirements.txt /opt/dtnd/lib/dtnd/compose/
COPY compose/grafana /opt/dtnd/lib/dtnd/compose/grafana
COPY compose/prometheus/*.yml /opt/dtnd/lib/dtnd/compose/prometheus/
RUN install /opt/dtnd/lib/container.sh /usr/local/bin/container && sh /opt/dtnd/install.sh finish

ENV PATH=/opt/dtnd/venv/bin:$PATH
USER dtnd
WORKDIR /state
CMD ["dtnd", "--help"]
