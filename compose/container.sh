#!/bin/bash
# The entry point of the testbed's containers. A health check costs far less in Bash than in Python.
set -u

# check_http ADDRESS/PORT PATH: succeed if a GET of PATH returns status 200.
check_http() (
    exec 3<>"/dev/tcp/$1" && printf 'GET %s HTTP/1.0\r\n\r\n' "$2" >&3 && [[ $(cat <&3) == HTTP/1.?\ 200* ]]
)

# run_shaper NAME OPTION...: run the shaper, and restart it in this container whenever it exits. A restarted
# container would have a new network namespace, while the node would remain in the old one.
run_shaper() {
    # The signal is not forwarded: the shaper would remove the shaping while its node may still be sending.
    trap exit TERM INT
    while true; do
        dtnd shaper /testbed/scenario.toml "$@" &
        wait $!
        echo "the shaper exited with status $?; its links are closed until it restarts" >&2
        sleep 2
    done
}

# run_node SHAPER_ADDRESS/PORT NAME: wait for the shaper, since Docker restarts containers in any order.
run_node() {
    until check_http "$1" /ready 2>/dev/null; do sleep 0.2; done
    exec dtnd node /testbed/scenario.toml "$2" --state /state
}

# wait_for_start COMMAND...: run COMMAND once `dtnd run` has written time zero to /testbed/start.
wait_for_start() {
    trap exit TERM INT
    until [[ -e /testbed/start ]]; do sleep 0.1; done
    exec "$@" --start "$(</testbed/start)"
}

# compose.yaml may run an image built by another version of dtnd, so the first three names must not change.
case $1 in
answers) check_http "${@:2}" ;;
shaper) run_shaper "${@:2}" ;;
node) run_node "${@:2}" ;;
wait-for-start) wait_for_start "${@:2}" ;;
*) echo "container: unknown command '$1'" >&2 && exit 2 ;;
esac
