// Package testserver gives a test real servers on loopback, and ways to make
// them fail. Everything that it starts ends with the test.
//
// A test that needs a server which this machine cannot provide is skipped, or
// fails if DEDUP_TEST_REQUIRE is set.
package testserver

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

const (
	loopback = "127.0.0.1"

	patience = testnet.Patience
)

// The root module's tests need these too, so they live in [testnet].
type (
	// A Proxy relays TCP connections to a server, and lets a test interfere.
	Proxy = testnet.Proxy
	// A Filter sees each chunk that goes one way through a Proxy.
	Filter = testnet.Filter
	// A Conn is one relayed connection.
	Conn = testnet.Conn
)

// These are [testnet]'s functions of the same names.
var (
	NewProxy   = testnet.NewProxy
	DeadAddr   = testnet.DeadAddr
	Eventually = testnet.Eventually

	reservePort = testnet.ReservePort
)

// Options configures each server of a deployment.
type Options struct {
	Password string   // for Redis: of the default user, also on Sentinels
	Certs    *Certs   // if set, clients need TLS and a certificate
	Config   []string // more settings, in the server's own format
	Network  *Network // if set, all traffic goes through it
}

// EveryURL has a function for each backend, by name, that returns a URL of it.
var EveryURL = map[string]func(testing.TB) string{
	"memory":   func(testing.TB) string { return "memory://" },
	"redis":    RedisURL,
	"etcd":     EtcdURL,
	"zk":       ZooKeeperURL,
	"postgres": PostgresURL,
	"mysql":    MySQLURL,
	"sqlite":   storetest.SQLiteURL,
}

func givenOr(variable string, start func() (url string)) string {
	if url := os.Getenv(variable); url != "" {
		return url
	}
	return start()
}

// Slow skips the test under -short, which is how plain `make test` keeps to ten minutes. It is for a test that
// kills processes, puts a server under load, or waits for long. One that starts a cluster or a browser need not call it.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("it is slow; `make test ALL=1` runs it")
	}
}

// Missing skips the test for want of something, or fails it where skips are not allowed.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("DEDUP_TEST_REQUIRE") != "" {
		t.Fatalf("missing %s", what)
	}
	t.Skipf("missing %s; `make test` sets it up", what)
}

func addr(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

func listens(port int) error {
	conn, err := net.Dial("tcp", addr(port))
	if err != nil {
		return err
	}
	return conn.Close()
}

// contains returns err, or an error unless the text from source has all of want.
func contains(source, text string, err error, want ...string) error {
	for _, part := range want {
		if err == nil && !strings.Contains(text, part) {
			err = fmt.Errorf("%s lacks %q: %.300s", source, part, text)
		}
	}
	return err
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
