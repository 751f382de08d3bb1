#!/bin/sh
# Installs dtnd under /opt/dtnd, in an image or on a host.
#   install.sh          installs requirements.txt from wheels only, so that a Raspberry Pi compiles nothing
#   install.sh finish   byte-compiles the source, once it is in /opt/dtnd/lib
set -eu
umask 022
cd /opt/dtnd

if [ "${1:-}" = finish ]; then
    # dtnd looks for its built-in scenarios here, but a checkout has them outside the package.
    mkdir -p lib/dtnd/contact-plans
    chmod -R a+rX lib
    venv/bin/python -m compileall -q -f lib
    exit
fi

python3 -m venv --clear venv
venv/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --only-binary :all: -r requirements.txt
echo /opt/dtnd/lib >"$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/dtnd.pth"
printf '#!/bin/sh\nexec /opt/dtnd/venv/bin/python -P -m dtnd "$@"\n' >/usr/local/bin/dtnd
chmod 755 /usr/local/bin/dtnd
