package testserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	goredis "github.com/redis/go-redis/v9"
)

// MasterName is what the Sentinels call their primary.
const MasterName = "main"

// RedisURL returns the URL of a Redis that the test must not disturb, and on
// which it must keep to a namespace of its own: DEDUP_TEST_REDIS_URL, or a new server.
func RedisURL(t testing.TB) string {
	t.Helper()
	if url := os.Getenv("DEDUP_TEST_REDIS_URL"); url != "" {
		return url
	}
	return "redis://" + StartRedis(t, RedisOptions{}).Addr
}

// RedisOptions configures each server of a deployment.
type RedisOptions struct {
	Password string   // of the default user, also on Sentinels
	Certs    *Certs   // if set, only TLS with a client certificate is served
	Config   []string // more lines for redis.conf, but not for Sentinels
}

// A Redis is one Redis server or Sentinel.
type Redis struct {
	*Server
	Admin *goredis.Client

	port, busPort int
}

// Do runs a command that must succeed.
func (r *Redis) Do(command ...any) any {
	r.t.Helper()
	reply, err := r.Admin.Do(r.t.Context(), command...).Result()
	must(r.t, err)
	return reply
}

// expect returns a condition: that the reply to command contains all of want.
func (r *Redis) expect(command string, want ...string) func() error {
	return func() error {
		var args []any
		for word := range strings.FieldsSeq(command) {
			args = append(args, word)
		}
		reply, err := r.Admin.Do(context.Background(), args...).Result()
		for _, text := range want {
			if err == nil && !strings.Contains(fmt.Sprint(reply), text) {
				err = fmt.Errorf("%s lacks %q: %v", command, text, reply)
			}
		}
		return err
	}
}

// StartRedis starts one server.
func StartRedis(t testing.TB, opts RedisOptions) *Redis {
	t.Helper()
	return startRedis(t, opts, opts.Config)
}

func startRedis(t testing.TB, opts RedisOptions, config []string, flags ...string) *Redis {
	t.Helper()
	r := &Redis{port: reservePort(t)}
	lines := []string{"bind " + loopback, "dir .", fmt.Sprint("port ", r.port)}
	if len(flags) == 0 {
		lines = append(lines, `save ""`, "repl-diskless-sync-delay 0", fmt.Sprintf("masterauth %q", opts.Password))
	}
	if opts.Password != "" {
		lines = append(lines, fmt.Sprintf("requirepass %q", opts.Password))
	}
	files := map[string]string{}
	if opts.Certs != nil {
		maps.Copy(files, opts.Certs.files)
		lines = append(lines, "port 0", fmt.Sprint("tls-port ", r.port), "tls-replication yes", "tls-cluster yes",
			"tls-ca-cert-file ca.pem", "tls-cert-file cert.pem", "tls-key-file key.pem")
	}
	files["redis.conf"] = strings.Join(append(lines, config...), "\n") + "\n"

	r.Admin = goredis.NewClient(&goredis.Options{
		Addr: addr(r.port), Password: opts.Password, TLSConfig: opts.Certs.clientConfig(), Protocol: 2, DialerRetries: 1,
	})
	t.Cleanup(func() { _ = r.Admin.Close() })
	p := program{argv: append([]string{"redis-server", "redis.conf"}, flags...), files: files, debian: "redis-server"}
	r.Server = launch(t, p, addr(r.port), func() error {
		// Dialing first spares the log go-redis's complaints.
		conn, err := net.Dial("tcp", addr(r.port))
		if err != nil {
			return err
		}
		return errors.Join(conn.Close(), r.expect("ping", "PONG")())
	})
	r.AwaitReady()
	return r
}

// A RedisDeployment is a Cluster, or a primary with replicas and Sentinels.
type RedisDeployment struct {
	Nodes     []*Redis // the first primaries come first
	Sentinels []*Redis
}

// Hosts returns the host list for a URL.
func (d *RedisDeployment) Hosts() string {
	seeds := d.Sentinels
	if seeds == nil {
		seeds = d.Nodes
	}
	var addrs []string
	for _, r := range seeds {
		addrs = append(addrs, r.Addr)
	}
	return strings.Join(addrs, ",")
}

// StartRedisCluster starts a Cluster of three primaries.
func StartRedisCluster(t testing.TB, opts RedisOptions) *RedisDeployment {
	t.Helper()
	const primaries, slots = 3, 16384
	d := &RedisDeployment{}
	for i := range primaries {
		bus := reservePort(t)
		r := startRedis(t, opts, append([]string{"cluster-enabled yes", "cluster-port " + strconv.Itoa(bus)}, opts.Config...))
		r.busPort = bus
		r.Do("cluster", "set-config-epoch", i+1)
		r.Do("cluster", "addslotsrange", i*slots/primaries, (i+1)*slots/primaries-1)
		for _, other := range d.Nodes {
			r.Do("cluster", "meet", loopback, other.port, other.busPort)
		}
		d.Nodes = append(d.Nodes, r)
	}
	for _, r := range d.Nodes {
		Eventually(t, "the cluster to form", r.expect("cluster info", "cluster_state:ok"))
	}
	return d
}

// StartRedisSentinel starts a primary, a replica and three Sentinels.
func StartRedisSentinel(t testing.TB, opts RedisOptions) *RedisDeployment {
	t.Helper()
	primary := StartRedis(t, opts)
	replica := startRedis(t, opts, append([]string{fmt.Sprint("replicaof ", loopback, " ", primary.port)}, opts.Config...))
	Eventually(t, "the replica to catch up", primary.expect("info replication", "state=online"))

	d := &RedisDeployment{Nodes: []*Redis{primary, replica}}
	config := []string{
		fmt.Sprint("sentinel monitor ", MasterName, " ", loopback, " ", primary.port, " 2"),
		"sentinel down-after-milliseconds " + MasterName + " 2000",
		"sentinel failover-timeout " + MasterName + " 3000",
	}
	if opts.Password != "" {
		config = append(config, fmt.Sprintf("sentinel auth-pass %s %q", MasterName, opts.Password))
	}
	for range 3 {
		d.Sentinels = append(d.Sentinels, startRedis(t, opts, config, "--sentinel"))
	}
	for _, s := range d.Sentinels {
		Eventually(t, "the Sentinels to meet", s.expect("info sentinel", "status=ok", "slaves=1", "sentinels=3"))
	}
	return d
}
