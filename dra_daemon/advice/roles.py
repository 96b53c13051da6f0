"""What a workload probably is, by its name, and the weight that `dra init` proposes for it."""

import re
from enum import Enum


class Role(Enum):
    DATABASE = "a database"
    SERVICE = "a service"
    SESSIONS = "user sessions"
    BATCH = "batch work"


WEIGHTS = {Role.DATABASE: 10, Role.SERVICE: 10, Role.SESSIONS: 3, Role.BATCH: 1}
"""Sessions stay above batch work, so that an administrator's shell is not in the idle class."""

# The first match wins: postgresql-backup.service is batch work.
_WORDS = {
    Role.BATCH: r"batch|backups?|background|borg|restic|builds?|buildkite|ci|jobs?|runners?|"
    r"slurmd?|condor|boinc|etl|transcod[a-z]+",
    Role.DATABASE: r"db|database|postgres(ql)?|mysqld?|mariadb|mongo(d|db)|redis|valkey|memcached|"
    r"cassandra|scylla|clickhouse|elasticsearch|opensearch|etcd|influxdb",
    Role.SERVICE: r"web|api|app|nginx|apache|httpd|caddy|haproxy|envoy|traefik|varnish|php|tomcat|"
    r"jetty|wildfly|gunicorn|uwsgi|puma|rabbitmq|kafka|named|unbound|dovecot|grafana|prometheus",
}


def known_role(target: str) -> Role | None:
    if target == "user.slice":
        return Role.SESSIONS
    name = target.replace(r"\x2d", "-").lower()
    for role, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name):
            return role
    return None
