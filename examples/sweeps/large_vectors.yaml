# OLYMPIA's "large vectors" setting.
protocol: [plain, falkor, shamir, shamir_unpacked, stevens, bonawitz, bell, sharing_sharing, acorn,
           dhsa, mkhe_v1, mkhe_v2, threshold_bfv]
clients: 64
length: [10, 100, 1000, 10000, 100000]
dropped: 5%
latency_ms: 10
repeats: 3
exclude:
  - {protocol: shamir_unpacked, length: 100000}  # its server would hold 3 GB of shares
