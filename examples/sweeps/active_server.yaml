# OLYMPIA's price of privacy against a server that cheats.
protocol: [falkor, shamir, stevens, bonawitz, bell, sharing_sharing, acorn]
clients: 64
length: 10000
active_server: [false, true]
dropped: 5%
repeats: 3
