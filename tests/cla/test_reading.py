"""Timestamps of the datagrams that a daemon reads from its socket."""

import asyncio
import socket

from dtnd.scenario.load import load
from tests.cluster import LTP_PORT
from tests.in_process_node import open_daemon


async def test_receive_timestamp_is_later_than_the_send_time(cluster):
    network, state_directory = (
        load(cluster.write_chain_scenario().scenario_path, {}),
        cluster.get_state_directory("a"),
    )
    state_directory.mkdir()
    send_times, receive_times, finished = [], [], asyncio.Event()

    def send_datagram():
        send_times.append(daemon.clock.get_time())
        neighbour_socket.sendto(b"?", (cluster.addresses["a"], LTP_PORT))

    def record_receive_time(datagrams, segment_size, now):
        receive_times.append(now)
        send_datagram() if len(receive_times) < 5 else finished.set()

    with socket.socket(type=socket.SOCK_DGRAM) as neighbour_socket:
        neighbour_socket.bind((cluster.addresses["b"], LTP_PORT))
        async with open_daemon(network, "a", state_directory) as daemon, asyncio.timeout(30):
            daemon.links.adjacencies[2].link.receive_datagrams = record_receive_time
            daemon.start()
            send_datagram()
            await finished.wait()
    assert all(
        send_time < receive_time for send_time, receive_time in zip(send_times, receive_times, strict=True)
    )
