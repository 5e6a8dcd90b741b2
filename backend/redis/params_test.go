package redis

import (
	"reflect"
	"strings"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/storetest"
)

// No two parameters have the same value, so that one which sets the wrong option shows.
const everyTopology = "protocol=3&client_name=shop&auth_empty_password=true&identity_suffix=v1&context_timeout_enabled=0" +
	"&dial_timeout=3&read_timeout=4s&write_timeout=0&pool_timeout=500ms&max_retries=2&min_retry_backoff=1ms&max_retry_backoff=-1" +
	"&dialer_retries=4&dialer_retry_timeout=2ms&read_buffer_size=70000&write_buffer_size=80000&pool_fifo=1&pool_size=20" +
	"&min_idle_conns=5&max_idle_conns=6&max_active_conns=30&max_concurrent_dials=7&pipeline_pool_size=8&pipeline_min_idle_conns=1" +
	"&pipeline_read_buffer_size=9000&pipeline_write_buffer_size=10000&conn_max_lifetime_jitter=2h&conn_max_lifetime_reap_interval=9"

const lifetimes = "&conn_max_lifetime=1h&conn_max_idle_time=1m"

// Nothing is dialled here. The URLs are only parsed.
func TestURLsMeanWhatTheyDoInGoRedis(t *testing.T) {
	for _, url := range []string{
		"redis://app:pw@a/3?db=1&" + everyTopology + lifetimes + "&disable_identity=true",
		"rediss://app@a:1/3?" + everyTopology + "&idle_timeout=7&max_conn_age=8&skip_verify=true",
		"rediss://app:pw@a:1?addr=b:2&addr=c:3&" + everyTopology + lifetimes + "&max_redirects=9&failing_timeout_seconds=10&read_only=false",
		"rediss://app:pw@a:1?addr=b:2&" + everyTopology + lifetimes + "&tls_verify_node_host=true",
		"rediss://watch:theirs@a/2?master_name=main&addr=b:2&username=app&password=pw&" + everyTopology + lifetimes +
			"&sentinel_auth_empty_password=true&disableIdentity=true&replica_only=false",
	} {
		u, err := backend.ParseURL(url)
		storetest.Must(t, err)
		opts, err := clientOptions(u)
		storetest.Must(t, err)
		opts.MaintNotificationsConfig = nil

		var ours, theirs any
		switch {
		case strings.Contains(url, "master_name"):
			ours = opts.Failover()
			theirs, err = goredis.ParseFailoverURL(url)
		case opts.IsClusterMode:
			ours = opts.Cluster()
			theirs, err = goredis.ParseClusterURL(url)
		default:
			simple := opts.Simple()
			simple.Network, ours = "tcp", simple
			theirs, err = goredis.ParseURL(url)
		}
		storetest.Must(t, err)
		for field, got := range reflect.ValueOf(ours).Elem().Fields() {
			want := reflect.ValueOf(theirs).Elem().FieldByIndex(field.Index)
			if field.IsExported() && !reflect.DeepEqual(got.Interface(), want.Interface()) {
				t.Errorf("%.50s: %s is %v, and in go-redis %v", url, field.Name, got, want)
			}
		}
	}
}

func TestOurOwnSchemesVerifyEachNodeByItsHost(t *testing.T) {
	for _, url := range []string{"rediss+cluster://a,b", "rediss+sentinel://a,b/main"} {
		u, err := backend.ParseURL(url)
		storetest.Must(t, err)
		opts, err := clientOptions(u)
		storetest.Must(t, err)
		if config := opts.TLSConfig; config.ServerName != "" || config.InsecureSkipVerify {
			t.Errorf("%s has the server name %q, and InsecureSkipVerify %v", url, config.ServerName, config.InsecureSkipVerify)
		}
	}
}

func TestOnlyNoneTurnsTheCheckOfCertificatesOff(t *testing.T) {
	for query, skips := range map[string]bool{
		"ssl_cert_reqs=required": false, "ssl_cert_reqs=CERT_REQUIRED": false, "ssl_cert_reqs=optional": false, "ssl_cert_reqs=": false,
		"ssl_cert_reqs=none": true, "ssl_cert_reqs=CERT_NONE&skip_verify=true": true,
	} {
		u, err := backend.ParseURL("valkeys://a?family=0&" + query)
		storetest.Must(t, err)
		opts, err := clientOptions(u)
		storetest.Must(t, err)
		if opts.TLSConfig.InsecureSkipVerify != skips {
			t.Errorf("with %s, InsecureSkipVerify is %t", query, !skips)
		}
	}
}
