# OLYMPIA's bandwidth experiment: a limit on the server, with and without one on the clients.
protocol: [plain, falkor, shamir, shamir_unpacked, stevens, bonawitz, bell, sharing_sharing, acorn,
           dhsa, mkhe_v1, mkhe_v2, threshold_bfv]
clients: 64
length: 100
dropped: 5%
latency_ms: 10
server_mbps: [1, 100, unlimited]
client_mbps: [1, unlimited]
repeats: 3
