// Package testserver gives a test real servers on loopback, and ways to make
// them fail. Everything that it starts ends with the test.
//
// A test that needs a server which this machine cannot provide is skipped, or
// fails if DEDUP_TEST_REQUIRE is set.
package testserver

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"
)

const (
	loopback = "127.0.0.1"

	// patience is for a busy CI machine. Nothing waits for that long when all is well.
	patience = 90 * time.Second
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
}

func givenOr(variable string, start func() (url string)) string {
	if url := os.Getenv(variable); url != "" {
		return url
	}
	return start()
}

// Missing skips the test for want of something, or fails it where skips are not allowed.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("DEDUP_TEST_REQUIRE") != "" {
		t.Fatalf("missing %s", what)
	}
	t.Skipf("missing %s; `make test` sets it up", what)
}

// Eventually waits until condition returns nil.
func Eventually(t testing.TB, what string, condition func() error) {
	t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(50 * time.Millisecond) {
		err := condition()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s: %v", what, err)
		}
	}
}

// DeadAddr returns a loopback address on which nothing listens while the test runs.
func DeadAddr(t testing.TB) string {
	t.Helper()
	return addr(reservePort(t))
}

func addr(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

func listens(port int) error {
	conn, err := net.Dial("tcp", addr(port))
	if err != nil {
		return err
	}
	return conn.Close()
}

// reservePort returns a TCP port that stays the test's own while its server is
// down. It is below the range that the kernel hands out, and the UDP port of the
// same number is held as a lock against other test processes.
func reservePort(t testing.TB) int {
	t.Helper()
	for range 1000 {
		port := 10000 + rand.IntN(22000)
		lock, err := net.ListenPacket("udp", addr(port))
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = lock.Close() })
		if probe, err := net.Listen("tcp", addr(port)); err == nil {
			stopListening(probe.(*net.TCPListener))
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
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
