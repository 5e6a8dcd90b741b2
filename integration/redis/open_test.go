package redis_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestOpenNamesWhatIsWrongWithTheServer(t *testing.T) {
	t.Parallel()
	certs, strangers, dead := testserver.NewCerts(t), testserver.NewCerts(t), testserver.DeadAddr(t)
	plain := testserver.StartRedis(t, testserver.Options{Password: "right", Config: []string{aclUser}}).Addr
	secure := testserver.StartRedis(t, testserver.Options{Certs: certs}).Addr
	sentinel := testserver.StartRedisSentinel(t, testserver.Options{})
	clustered := testserver.StartRedis(t, testserver.Options{Config: []string{"cluster-enabled yes"}})

	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{
		"redis://:SECRET@" + dead:                                                  "connection refused",
		"redis+cluster://:SECRET@" + dead:                                          "connection refused",
		"redis+sentinel://:SECRET@" + dead + "/main":                               "connection refused",
		"redis://" + plain:                                                         "NOAUTH",
		"redis://:SECRET@" + plain:                                                 "WRONGPASS",
		"redis://app:SECRET@" + plain:                                              "WRONGPASS",
		"redis://app:app-secret@" + plain + "?namespace=foreign":                   "NOPERM",
		"redis://:right@" + plain + "/99":                                          "DB index",
		"redis+cluster://:right@" + plain:                                          "cluster support disabled",
		"rediss://" + secure + "?" + strangers.TrustParam():                        "unknown authority",
		"rediss://" + secure + "?" + certs.TrustParam() + "&tls_server_name=other": "wanted to match other",
		"redis://" + sentinel.Nodes[1].Addr:                                        "replica",
		"redis+sentinel://" + sentinel.Hosts() + "/other":                          "other",
	})
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{
		"redis://" + sentinel.Sentinels[0].Addr: "use redis+sentinel://",
		"redis://" + clustered.Addr:             "use redis+cluster://",
	})
}

func TestOpenShowsNoPasswordThatTheServerRepeats(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{`rename-command AUTH ""`, `rename-command HELLO ""`}})
	var log bytes.Buffer
	_, err := dedup.Open(t.Context(), "redis://:SECRET@"+server.Addr+"?timeout=1s", dedup.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	if said := fmt.Sprint(err, &log); err == nil || !strings.Contains(said, "unknown command") || strings.Contains(said, "SECRET") {
		t.Errorf("Open gave and logged %s", said)
	}
}

// Twemproxy closes the connection at a command that it does not know, and go-redis starts each with HELLO.
func TestAProxyThatHangsUpIsNamed(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	proxy.FilterRequests(func(c *testserver.Conn, _ []byte) []byte { c.Cut(); return nil })
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{"redis://" + proxy.Addr: "Twemproxy"})
	if _, err := clients["borrowed"](t, proxy.Addr).Get(t.Context(), "k"); !strings.Contains(fmt.Sprint(err), "Twemproxy") {
		t.Errorf("through New, Get = %v", err)
	}
}

func TestOpensTheURLsOfGoRedis(t *testing.T) {
	t.Parallel()
	const params = "protocol=3&client_name=shop&dial_timeout=3&read_timeout=0&max_retries=2&min_idle_conns=1&route_randomly=true"
	certs := testserver.NewCerts(t)
	alone := testserver.StartRedis(t, testserver.Options{Certs: certs})
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	sentinel := testserver.StartRedisSentinel(t, testserver.Options{Password: "watch", Config: []string{"user app on >app-secret ~* +@all"}})
	dead := testserver.DeadAddr(t)
	for _, url := range []string{
		"rediss://" + alone.Addr + "/1?db=2&skip_verify=true&" + certs.IdentityParams(),
		"redis://" + dead + "?addr=" + cluster.Hosts(),
		"redis://:watch@" + dead + "?master_name=main&username=app&password=app-secret&addr=" + sentinel.Sentinels[0].Addr,
	} {
		runsOnce(t, storetest.Open(t, url+"&"+params), "k")
	}
	if said := fmt.Sprint(alone.Do("client", "list"), alone.Do("info", "keyspace")); !strings.Contains(said, "name=shop") || !strings.Contains(said, "db2:") {
		t.Errorf("the server says %s", said)
	}
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{"rediss://" + alone.Addr + "?skip_verify=1&" + certs.TrustParam(): "unsafe beside tls_ca"})
}

func TestOpenWarnsOnlyIfItCannotSeeThePolicy(t *testing.T) {
	t.Parallel()
	for config, want := range map[string]string{
		"maxmemory-policy noeviction":           "",
		"maxmemory-policy volatile-lru":         "",
		"user default on nopass ~* +@all -info": "could not read the server's settings",
		`rename-command INFO ""`:                "could not read the server's settings",
	} {
		var log bytes.Buffer
		server := testserver.StartRedis(t, testserver.Options{Config: []string{config}})
		storetest.Open(t, "redis://"+server.Addr, dedup.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		if got := log.String(); !strings.Contains(got, want) || (want == "") != (got == "") {
			t.Errorf("with %s, Open logged %q", config, got)
		}
	}
}

func TestMinReplicasToWriteHoldsOrIsReported(t *testing.T) {
	t.Parallel()
	store := redis.New(testserver.StartRedis(t, testserver.Options{Config: []string{"min-replicas-to-write 1"}}).Admin, redis.Options{})
	_, refusal := store.Create(t.Context(), "k", []byte("v"), time.Hour)
	findings, err := store.Audit(t.Context())
	if reported := strings.Contains(fmt.Sprint(findings), "min-replicas-to-write"); reported != (refusal == nil) || err != nil {
		t.Errorf("Create = %v, and Audit = %v, %v", refusal, findings, err)
	}
}

func TestAuditOfReplicasAndPersistence(t *testing.T) {
	t.Parallel()
	alone := testserver.StartRedis(t, testserver.Options{})
	primary := testserver.StartRedisSentinel(t, testserver.Options{Config: []string{"appendonly yes"}}).Nodes[0]
	for _, c := range []struct {
		server      *testserver.Redis
		minReplicas int
		want        string
	}{
		{alone, 0, `{Redis has appendonly off.* false} {a primary has no replica.* false}`},
		{primary, -1, `{a primary has 1 replicas and 0 must confirm[^}]* false}`},
		{primary, 0, ``},
		{primary, 1, ``},
		{primary, 2, `{[^}]*its calls fail true}`},
	} {
		findings, err := redis.New(c.server.Admin, redis.Options{MinReplicas: c.minReplicas}).Audit(t.Context())
		if !regexp.MustCompile(`^\[`+c.want+`]$`).MatchString(fmt.Sprint(findings)) || err != nil {
			t.Errorf("with MinReplicas %d: %v, %v", c.minReplicas, findings, err)
		}
	}
}
