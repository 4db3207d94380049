"""What each hash, signature and derived key starts with, so that none can stand for another.

Stored identities, jobs and answers depend on these, so none may change.
"""

# Identities
FINGERPRINT = b"falkor/v1/fingerprint"
PUBLIC_IDENTITY = b"falkor/v2/public-identity"
ED25519 = b"falkor/v1/ed25519"
ML_KEM = b"falkor/v1/ml-kem-768"
X25519 = b"falkor/v1/x25519"

# Rounds
JOB = b"falkor/v1/job"
SECRET = b"falkor/v1/secret"
ENROLMENT = b"falkor/v1/enrolment"
MODEL = b"falkor/v2/model"
ROUND = b"falkor/v2/round"
ROUND_OF_VERSION_1 = b"falkor/v1/round"
COHORT = b"falkor/v1/cohort"
TOTAL = b"falkor/v1/total"
NOISE = b"falkor/v2/noise"
NOISE_OF_VERSION_1 = b"falkor/v1/noise"

# Transports
REQUEST = b"falkor/v1/request"
WORKERS = b"falkor/v1/workers"
DISTRIBUTED = b"falkor/v1/distributed"
FLOWER_ROUND = b"falkor/v2/flower-round"
FLOWER_AGREEMENT = b"falkor/v1/flower-agreement"

# The other protocols
SESSION = b"falkor/v1/session"
PAIR = b"falkor/v1/pair"
