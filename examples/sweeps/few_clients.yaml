# OLYMPIA's "few clients" setting.
protocol: [plain, falkor, shamir, shamir_unpacked, stevens, bonawitz, bell, sharing_sharing, acorn,
           dhsa, mkhe_v1, mkhe_v2, threshold_bfv]
clients: [8, 16, 32, 64, 128]
length: 100
dropped: 5%
latency_ms: 10
repeats: 3
