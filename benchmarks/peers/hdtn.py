"""HDTN's router and its applications. Each application is a separate node with one link."""

import json
import struct
from itertools import count

from benchmarks.peers.peer_node import HOST, LTP_SEGMENT_BYTES, PeerLink, PeerNode

_APPS_DIRECTORY = "common/bpcodec/apps"
_FILE_HEADER = struct.Struct("<QQIB3x")
"""The header of a bpsendfile payload: file size, chunk offset, chunk length and name length."""
_MAX_BUNDLE_BYTES = 20_000_000
_CONVERGENCE_LAYERS = {"ltp": "ltp_over_udp", "udp": "udp", "tcp": "tcpcl_v4"}


def encode_file_payload(name, data):
    """Return the payload that bpsendfile builds for a file `name` with `data`, which bpreceivefile saves."""
    return _FILE_HEADER.pack(len(data), 0, len(data), len(name)) + name.encode() + data


def zero_header_padding(payload):
    """Return `payload` with the header padding zeroed, which bpsendfile leaves uninitialised."""
    return _FILE_HEADER.pack(*_FILE_HEADER.unpack_from(payload)) + payload[_FILE_HEADER.size :]


class Hdtn(PeerNode):
    def __init__(self, build, directory, pipeline=50, margin_ms=1000, batch=1):
        """`pipeline` limits the unacknowledged bundles per link; `batch` is datagrams per system call."""
        super().__init__(directory)
        self._build_directory, self._pipeline, self._margin_ms, self._batch = (
            build,
            pipeline,
            margin_ms,
            batch,
        )
        self._serial_numbers = count()

    def _build_ltp_config(self, number, link):
        return {
            "thisLtpEngineId": number,
            "remoteLtpEngineId": link.neighbour,
            "oneWayLightTimeMs": 0,
            "oneWayMarginTimeMs": self._margin_ms,
            "clientServiceId": 1,
            "numRxCircularBufferElements": 10_000,
            "ltpMaxRetriesPerSerialNumber": 10,
            "ltpRandomNumberSizeBits": 64,
            "ltpMaxUdpPacketsToSendPerSystemCall": self._batch,
            "keepActiveSessionDataOnDisk": False,
            "activeSessionDataOnDiskNewFileDurationMs": 2000,
            "activeSessionDataOnDiskDirectory": ".",
        }

    def _build_inducts_config(self, number, links):
        def build_induct(link):
            common = {
                "name": "in",
                "convergenceLayer": _CONVERGENCE_LAYERS[link.transport],
                "boundPort": link.port,
            }
            if link.transport == "ltp":
                return (
                    common
                    | self._build_ltp_config(number, link)
                    | {
                        "ltpReportSegmentMtu": LTP_SEGMENT_BYTES,
                        "preallocatedRedDataBytes": 200_000,
                        "ltpRemoteUdpHostname": HOST,
                        "ltpRemoteUdpPort": link.remote_port,
                        "ltpRxDataSegmentSessionNumberRecreationPreventerHistorySize": 1000,
                        "ltpMaxExpectedSimultaneousSessions": 2 * self._pipeline,
                        "delaySendingOfReportSegmentsTimeMsOrZeroToDisable": 0,
                    }
                )
            common |= {"numRxCircularBufferElements": 200, "numRxCircularBufferBytesPerElement": 65_535}
            if link.transport == "udp":
                return common
            return common | {
                "keepAliveIntervalSeconds": 15,
                "tcpclV4MyMaxRxSegmentSizeBytes": 2_000_000,
                "tlsIsRequired": False,
                "certificatePemFile": "",
                "privateKeyPemFile": "",
                "diffieHellmanParametersPemFile": "",
            }

        return {"inductConfigName": "in", "inductVector": [build_induct(link) for link in links]}

    def _build_outducts_config(self, number, links):
        def build_outduct(link):
            common = {
                "name": "out",
                "convergenceLayer": _CONVERGENCE_LAYERS[link.transport],
                "nextHopNodeId": link.neighbour,
                "remoteHostname": HOST,
                "remotePort": link.remote_port,
                "maxNumberOfBundlesInPipeline": self._pipeline,
                "maxSumOfBundleBytesInPipeline": 10 * _MAX_BUNDLE_BYTES,
            }
            if link.transport == "ltp":
                return (
                    common
                    | self._build_ltp_config(number, link)
                    | {
                        "ltpDataSegmentMtu": LTP_SEGMENT_BYTES,
                        "ltpCheckpointEveryNthDataSegment": 0,
                        "ltpSenderBoundPort": link.port,
                        # A ping before the batch socket opens disables the link permanently.
                        "ltpSenderPingSecondsOrZeroToDisable": 2 * (self._batch == 1),
                        "delaySendingOfDataSegmentsTimeMsOrZeroToDisable": 0,
                    }
                )
            if link.transport == "udp":
                return common
            return common | {
                "keepAliveIntervalSeconds": 15,
                "tcpclAllowOpportunisticReceiveBundles": True,
                "tcpclV4MyMaxRxSegmentSizeBytes": 2_000_000,
                "tryUseTls": False,
                "tlsIsRequired": False,
                "useTlsVersion1_3": False,
                "doX509CertificateVerification": False,
                "verifySubjectAltNameInX509Certificate": False,
                "certificationAuthorityPemFileForVerification": "",
            }

        return {"outductConfigName": "out", "outductVector": [build_outduct(link) for link in links]}

    def _write_json(self, value):
        path = self.directory / f"{next(self._serial_numbers)}.json"
        path.write_text(json.dumps(value, indent=2))
        return path

    def start_router(self, number, inbound_links, outbound_links, bits_per_s=0):
        """Start hdtn-one-process as node `number` and wait until it runs. `bits_per_s` 0 is unlimited."""
        pairs = [(number, link.neighbour, link.contact_start_s) for link in outbound_links]
        pairs += [(link.neighbour, node, 0) for link in outbound_links for node in link.reachable_nodes]
        keys = "contact", "source", "dest", "startTime", "endTime", "rateBitsPerSec", "owlt"
        plan = [
            dict(zip(keys, (index, *pair, 86_400, bits_per_s, 0), strict=True))
            for index, pair in enumerate(pairs)
        ]
        config = {
            "hdtnConfigName": "node",
            "userInterfaceOn": False,
            "mySchemeName": "ipn",
            "myNodeId": number,
            "myBpEchoServiceId": 2047,
            "myCustodialSsp": "none",
            "myCustodialServiceId": 0,
            "myRouterServiceId": 100,
            "isAcsAware": False,
            "acsMaxFillsPerAcsPacket": 100,
            "acsSendPeriodMilliseconds": 1000,
            "retransmitBundleAfterNoCustodySignalMilliseconds": 10_000,
            "maxBundleSizeBytes": _MAX_BUNDLE_BYTES,
            "maxIngressBundleWaitOnEgressMilliseconds": 2000,
            "bufferRxToStorageOnLinkUpSaturation": False,
            "maxLtpReceiveUdpPacketSizeBytes": 2000,
            "neighborDepletedStorageDelaySeconds": 0,
            "fragmentBundlesLargerThanBytes": 0,
            "enforceBundlePriority": False,
            "zmqBoundRouterPubSubPortPath": 10_000 + number,
            "zmqBoundTelemApiPortPath": 11_000 + number,
            "inductsConfig": self._build_inducts_config(number, inbound_links),
            "outductsConfig": self._build_outducts_config(number, outbound_links),
            "storageConfig": {
                "storageImplementation": "asio_single_threaded",
                "tryToRestoreFromDisk": False,
                "autoDeleteFilesOnExit": True,
                "totalStorageCapacityBytes": 8_192_000_000,
                "storageDeletionPolicy": "never",
                "storageDiskConfigVector": [{"name": "store", "storeFilePath": "store.bin"}],
            },
        }
        program = self._build_directory / "module/hdtn_one_process/hdtn-one-process"
        files = (
            "--hdtn-config-file",
            self._write_json(config),
            "--contact-plan-file",
            self._write_json({"contacts": plan}),
        )
        gui_directory = self._build_directory.parent / "module/telem_cmd_interface/src/gui"
        self.spawn_process(
            "router", program, *files, "--document-root", gui_directory, "--port-number", 12_000 + number
        )
        self.wait_for_log("router", "[ ingress  ][ info ]: Now running")

    def start_sink(self, program, number, link, *options):
        config = self._write_json(self._build_inducts_config(number, [link]))
        options = "--my-uri-eid", f"ipn:{number}.1", "--inducts-config-file", config, *options
        process = self.spawn_process("sink", self._build_directory / _APPS_DIRECTORY / program, *options)
        self.wait_for_log("sink", "Up and running")
        return process

    def start_source(self, program, number, link, destination, *options):
        config = self._write_json(self._build_outducts_config(number, [link]))
        names = "--my-uri-eid", f"ipn:{number}.2", "--dest-uri-eid", f"ipn:{destination}.1"
        options = *names, "--outducts-config-file", config, "--use-bp-version-7", *options
        return self.spawn_process(
            "source", self._build_directory / _APPS_DIRECTORY / program, "--force-disable-custody", *options
        )


class HdtnNode(Hdtn):
    """A router at node `number`, with bpreceivefile at `number + 1` and bpsendfile at `number + 2`."""

    def __init__(self, build, directory, number, links):
        super().__init__(build, directory)
        self.number, self.endpoint = number, number + 1
        self._source_port, sink_port = 13_000 + number, 14_000 + number
        save_options = "--save-directory", directory / "received"
        self.start_sink("bpreceivefile", self.endpoint, PeerLink(number, "tcp", sink_port, 0), *save_options)
        inbound_links = [*links, PeerLink(number + 2, "tcp", self._source_port, 0)]
        self.start_router(
            number, inbound_links, [*links, PeerLink(self.endpoint, "tcp", 0, sink_port)], 80_000_000
        )

    def start_receiver(self):
        """Do nothing: the receiver runs from start-up."""

    def read_received_payloads(self):
        return [
            encode_file_payload(path.name, path.read_bytes())
            for path in (self.directory / "received").iterdir()
        ]

    def send(self, node, payloads):
        """Send `payloads` to `node`. Each must come from `encode_file_payload`, with a suffix in its name."""
        directory = self.directory / f"sent{next(self._serial_numbers)}"
        directory.mkdir()
        for payload in payloads:
            start = _FILE_HEADER.size + _FILE_HEADER.unpack_from(payload)[3]
            (directory / payload[_FILE_HEADER.size : start].decode()).write_bytes(payload[start:])
        source_link = PeerLink(self.number, "tcp", 0, self._source_port)
        self.start_source(
            "bpsendfile", self.number + 2, source_link, node, "--file-or-folder-path", directory
        )
