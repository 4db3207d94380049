# OLYMPIA's latency experiment. The delays are one way.
protocol: [plain, falkor, shamir, shamir_unpacked, stevens, bonawitz, bell, sharing_sharing, acorn,
           dhsa, mkhe_v1, mkhe_v2, threshold_bfv]
clients: 64
length: 100
dropped: 5%
latency_ms: [0, 10, 100, 1000]
repeats: 3
