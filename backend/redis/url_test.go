package redis_test

import (
	"testing"

	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
)

func TestMain(m *testing.M) {
	logging.Disable()
	// After failed dials, this one sleeps for up to a second past Close.
	storetest.Main(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

func TestOpenRefusesBadURLs(t *testing.T) {
	t.Parallel()
	dead := testnet.DeadAddr(t)
	storetest.OpenFails(t, dedup.ErrInvalid, map[string]string{
		"redis://":                                                               "needs a host",
		"redis://" + dead + "," + dead:                                           "redis+cluster://",
		"redis://:SECRET@" + dead + "/one":                                       "database number",
		"redis://SECRET@" + dead:                                                 "no password",
		"redis://" + dead + "?min_replicas=-1":                                   "min_replicas",
		"redis://" + dead + "?restore_mb=-1":                                     "restore_mb must be",
		"redis://" + dead + "?allow_eviction=yes":                                "allow_eviction must be",
		"redis://" + dead + "?pool_size=many":                                    "pool_size",
		"redis://" + dead + "?tls_ca=ca.pem":                                     `unknown parameter "tls_ca"`,
		"rediss://" + dead + "?tls_ca=nothing.pem":                               "nothing.pem",
		"rediss://" + dead + "?tls_ca=url_test.go":                               "no PEM certificate",
		"rediss://" + dead + "?tls_cert=url_test.go":                             "tls_key",
		"rediss://" + dead + "?tls_cert=url_test.go&tls_key=-----BEGIN%20SECRET": "tls_key",
		"redis+sentinel://" + dead + "/main&sentinel_password=SECRET":            "start with ?",
		"redis+cluster://" + dead + "/1":                                         "only database 0",
		"redis+sentinel://" + dead:                                               "master's name",
		"redis://" + dead + "?min_replicas=":                                     "min_replicas",
		"redis://" + dead + "?dial_timout=1":                                     `unknown parameter "dial_timout"`,
		"redis://" + dead + "?dial_timeout=1;password=SECRET":                    "dial_timeout must be",
		"redis://" + dead + "?protocol=4":                                        "protocol must be",
		"redis://" + dead + "?min_idle_conns=9999999999":                         "min_idle_conns must be",
		"redis://" + dead + "?password=SECRET":                                   "go with master_name",
		"redis://" + dead + "?master_name=main&password=x&SECRET":                "must be written as %26",
		"redis://" + dead + "?master_name=main;password=SECRET":                  "master_name must be",
		"redis://" + dead + "?master_name=main&replica_only=true":                "replica_only is unsafe here",
		"redis://" + dead + "?master_name=main&username=SECRET":                  "no password",
		"redis://" + dead + "?addr=:SECRET%40" + dead:                            "withheld",
		"redis://" + dead + "?addr=a:b:c":                                        "addr must be",
		"redis://" + dead + "?addr=" + dead + "&db=1":                            "only database 0",
		"redis://" + dead + "?skip_verify=true":                                  `unknown parameter "skip_verify"`,
		"redis://" + dead + "?ssl_cert_reqs=required":                            `unknown parameter "ssl_cert_reqs"`,
		"rediss://" + dead + "?ssl_cert_reqs=off":                                "ssl_cert_reqs must be",
		"rediss://" + dead + "?ssl_cert_reqs=required&skip_verify=true":          "contradict each other",
		"rediss://" + dead + "?ssl_cert_reqs=none&skip_verify=false":             "contradict each other",
		"valkey://" + dead + "?family=5":                                         "family must be",
		"redis+sentinel://" + dead + "/main?master_name=other":                   `unknown parameter "master_name"`,
	})
}

func TestAProvidersURLGetsAsFarAsTheServer(t *testing.T) {
	t.Parallel()
	dead := testnet.DeadAddr(t)
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{
		`"valkey://` + dead + `?family=0"`:             "refused",
		"rediss://" + dead + "?ssl_cert_reqs=required": "refused",
	})
}
