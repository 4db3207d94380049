# OLYMPIA's "many clients" setting, for the protocols whose clients do not all meet.
protocol: [plain, falkor, bell, sharing_sharing, acorn]
clients: [100, 1000, 3000, 5000, 10000]
length: 100
dropped: 5%
latency_ms: 10
repeats: 1
