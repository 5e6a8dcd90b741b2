package testserver

import (
	"fmt"
	"net"
	"strings"
	"testing"
)

// PgBouncer refuses to run as root.
const pgBouncerScript = `[ "$(id -u)" != 0 ] || { chown -R postgres . && chmod o+x .. && as="setpriv --reuid=postgres --regid=postgres --clear-groups --pdeathsig=KILL"; }
exec $as /usr/sbin/pgbouncer pgbouncer.ini`

// StartPgBouncer starts a pooler in front of a server from [StartPostgres]. [PostgresAt] gives its URL too.
// config holds settings as name=value.
func StartPgBouncer(t testing.TB, postgresAddr string, config ...string) *Server {
	t.Helper()
	host, serverPort, err := net.SplitHostPort(postgresAddr)
	must(t, err)
	port := reservePort(t)
	lines := append([]string{
		"[databases]", fmt.Sprintf("* = host=%s port=%s", host, serverPort),
		"[pgbouncer]", "listen_addr=" + loopback, fmt.Sprint("listen_port=", port), "unix_socket_dir=",
		"auth_type=scram-sha-256", "auth_file=users.txt", "max_client_conn=500", "log_connections=0", "log_disconnections=0",
	}, config...)
	files := map[string]string{"pgbouncer.ini": strings.Join(lines, "\n") + "\n", "users.txt": `"dedup" "secret"` + "\n"}
	s := &Server{Addr: addr(port), ready: func() error { return listens(port) }}
	s.launch(t, program{debian: "pgbouncer", argv: []string{"sh", "-c", pgBouncerScript}, files: files, requires: []string{"/usr/sbin/pgbouncer"}})
	Eventually(t, "PgBouncer", s.ready)
	return s
}
