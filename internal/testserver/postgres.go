package testserver

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const postgresRoot = "/usr/lib/postgresql"

// PostgreSQL refuses to run as root. A change of user clears the signal that ends it with its parent.
const postgresScript = `set -e
PATH=$(ls -d ` + postgresRoot + `/*/bin | tail -n 1):$PATH
if [ "$(id -u)" = 0 ]; then
	chown -R postgres . && chmod o+x ..
	as="setpriv --reuid=postgres --regid=postgres --clear-groups --pdeathsig=QUIT"
fi
[ -d data ] || $as initdb --no-sync --locale=C --encoding=UTF8 --username=dedup --pwfile=password --auth=md5 data
exec $as postgres -D data "$@"`

// PostgresURL is like [RedisURL], with DEDUP_TEST_POSTGRES_URL.
func PostgresURL(t testing.TB) string {
	t.Helper()
	return givenOr("DEDUP_TEST_POSTGRES_URL", func() string { return PostgresAt(StartPostgres(t, Options{}).Addr) })
}

// PostgresAt returns the superuser's URL for a server from [StartPostgres], or a proxy to it.
func PostgresAt(addr string) string { return "postgres://dedup:secret@" + addr + "/postgres" }

// StartPostgres starts a server. opts.Config holds settings as name=value, and opts.Certs turns TLS on.
func StartPostgres(t testing.TB, opts Options) *Server {
	t.Helper()
	port, files := reservePort(t), opts.Certs.serverFiles()
	files["password"] = "secret"
	settings := fmt.Sprint("listen_addresses=", loopback, " unix_socket_directories= max_connections=200 port=", port)
	if opts.Certs != nil {
		settings += " ssl=on ssl_cert_file=../cert.pem ssl_key_file=../key.pem"
	}
	argv := []string{"sh", "-c", postgresScript, "sh"}
	for _, setting := range append(strings.Fields(settings), opts.Config...) {
		argv = append(argv, "-c", setting)
	}
	s := (&Server{Addr: addr(port)}).launch(t, program{debian: "postgresql", argv: argv, files: files, requires: []string{postgresRoot}, endsOnQuit: true})
	Eventually(t, "PostgreSQL", func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		conn, err := pgconn.Connect(ctx, PostgresAt(s.Addr))
		if err != nil {
			return err
		}
		return conn.Close(ctx)
	})
	return s
}
