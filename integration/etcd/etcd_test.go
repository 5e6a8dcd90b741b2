package etcd_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/etcd"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestMain(m *testing.M) { storetest.Main(m) }

// slack is for short TTLs: up to a second of rounding, a second in which the
// lease is shared, half a second until etcd looks, and the time to revoke it.
const slack = 3500 * time.Millisecond

var must, errOf = storetest.Must, storetest.ErrOf

// startOne starts a single member, and returns its URL and a plain client.
func startOne(t *testing.T, flags ...string) (url string, client *clientv3.Client) {
	addr := testserver.StartEtcd(t, 1, testserver.Options{Config: flags}).Hosts()
	return "etcd://" + addr, connect(t, clientv3.Config{Endpoints: []string{addr}})
}

func connect(t *testing.T, config clientv3.Config) *clientv3.Client {
	config.Logger = zap.NewNop()
	client, err := clientv3.New(config)
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// requireUser confines the user app to keys that start with prefix.
func requireUser(t *testing.T, admin *clientv3.Client, prefix string) {
	ctx := t.Context()
	must(t, errors.Join(
		errOf(admin.UserAdd(ctx, "root", "root-secret")), errOf(admin.RoleAdd(ctx, "root")), errOf(admin.UserGrantRole(ctx, "root", "root")),
		errOf(admin.UserAdd(ctx, "app", "p@ss")), errOf(admin.RoleAdd(ctx, "app")), errOf(admin.UserGrantRole(ctx, "app", "app")),
		errOf(admin.RoleGrantPermission(ctx, "app", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))),
		errOf(admin.AuthEnable(ctx)),
	))
}

func TestConformance(t *testing.T) {
	for name, start := range map[string]func(t *testing.T) (url string){
		"one node":    func(t *testing.T) string { return testserver.EtcdURL(t) },
		"three nodes": func(t *testing.T) string { return "etcd://" + testserver.StartEtcd(t, 3, testserver.Options{}).Hosts() },
		"TLS, client certificate and user": func(t *testing.T) string {
			certs := testserver.NewCerts(t)
			addr := testserver.StartEtcd(t, 1, testserver.Options{Certs: certs, Config: []string{"--bcrypt-cost=4"}}).Hosts()
			requireUser(t, connect(t, clientv3.Config{Endpoints: []string{addr}, TLS: certs.ClientConfig()}), "conformance-")
			return "etcd+tls://app:p%40ss@" + addr + "?" + certs.TrustParam() + "&" + certs.IdentityParams()
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			conformance.Run(t, storefaults.Config(start(t), slack))
		})
	}
}

func TestRecordsShareLeases(t *testing.T) {
	testserver.Slow(t)
	t.Parallel()
	const small, large = "map[50:1 100:10]", "map[50:1 1000:1]" // how many leases have how many keys
	for name, c := range map[string]struct {
		open func(t *testing.T, url string, client *clientv3.Client) backend.Store
		want string
	}{
		"a certificate's URL": {func(t *testing.T, _ string, client *clientv3.Client) backend.Store {
			certs := testserver.NewCerts(t)
			addr := testserver.StartEtcd(t, 1, testserver.Options{Certs: certs}).Hosts()
			client.Lease = connect(t, clientv3.Config{Endpoints: []string{addr}, TLS: certs.ClientConfig()}) // to count the leases there
			return storetest.OpenStore(t, "etcd+tls://"+addr+"?"+certs.TrustParam()+"&"+certs.IdentityParams())
		}, small},
		"nobody's URL": {func(t *testing.T, url string, _ *clientv3.Client) backend.Store { return storetest.OpenStore(t, url) }, large},
		"a user's URL": {func(t *testing.T, url string, _ *clientv3.Client) backend.Store {
			return storetest.OpenStore(t, strings.Replace(url, "//", "//app:secret@", 1))
		}, small},
		"nobody's client": {func(_ *testing.T, _ string, client *clientv3.Client) backend.Store {
			return etcd.New(client, etcd.Options{})
		}, large},
		"a user's client": {func(t *testing.T, _ string, client *clientv3.Client) backend.Store {
			return etcd.New(connect(t, clientv3.Config{Endpoints: client.Endpoints(), Username: "app", Password: "secret"}), etcd.Options{})
		}, small},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, client := startOne(t)
			ctx, store := t.Context(), c.open(t, url, client)
			for i := range 1050 {
				for _, value := range []string{"winner", "loser"} {
					must(t, errOf(store.Create(ctx, strconv.Itoa(i), []byte(value), 24*time.Hour-time.Duration(i)*time.Microsecond)))
				}
			}
			must(t, store.Close()) // which leaves a borrowed client open, and the records alone

			leases, err := client.Leases(ctx)
			must(t, err)
			sizes := map[int]int{}
			for _, lease := range leases.Leases {
				status, err := client.TimeToLive(ctx, lease.ID, clientv3.WithAttachedKeys())
				must(t, err)
				if sizes[len(status.Keys)]++; status.GrantedTTL != 86460 {
					t.Errorf("a lease lasts for %d s", status.GrantedTTL)
				}
			}
			if got := fmt.Sprint(sizes); got != c.want {
				t.Errorf("leases by their number of keys = %s, want %s", got, c.want)
			}
		})
	}
}

func TestReplacesALeaseThatIsGone(t *testing.T) {
	t.Parallel()
	_, client := startOne(t)
	ctx, store := t.Context(), etcd.New(client, etcd.Options{})
	must(t, errOf(store.Create(ctx, "first", []byte("v"), time.Hour)))
	first, err := client.Get(ctx, "first")
	must(t, err)
	must(t, errOf(client.Revoke(ctx, clientv3.LeaseID(first.Kvs[0].Lease))))
	must(t, errOf(store.Create(ctx, "second", []byte("v"), time.Hour)))
}

func TestFullCluster(t *testing.T) {
	t.Parallel()
	url, client := startOne(t, "--quota-backend-bytes=2000000")
	ctx, g, receipt := t.Context(), storetest.Open(t, url+"?timeout=10s"), bytes.Repeat([]byte("r"), 100_000)
	pay := func(key string) (dedup.Result[[]byte], error) {
		return dedup.Do(ctx, g, key, func(context.Context) ([]byte, error) { return receipt, nil })
	}
	var err error
	for i := 0; i < 1000 && err == nil; i++ {
		_, err = pay(strconv.Itoa(i))
	}
	if !errors.Is(err, dedup.ErrUnavailable) || !errors.Is(err, backend.ErrFull) {
		t.Fatalf("on a full cluster: %v", err)
	}
	if replay, err := pay("0"); !replay.Replayed {
		t.Errorf("replay on a full cluster: %v", err)
	}
	must(t, g.Ping(ctx))
	storefaults.IsNotReady(t, g, "store is full")

	wantFindings := func(want string) {
		findings, err := storetest.OpenStore(t, url).(backend.Auditor).Audit(ctx)
		if !regexp.MustCompile(`^\[`+want+`]$`).MatchString(fmt.Sprint(findings)) || err != nil {
			t.Errorf("Audit = %v, %v", findings, err)
		}
	}
	// Since 3.6 etcd also tells its quota.
	const full, alone = `{etcd reports [^}]*NOSPACE[^}]* true} ({the database has [^}]* true} )?`, `{etcd has 1 of the 3 members[^}]* false}`
	wantFindings(full + `{etcd has not been compacted[^}]* false} ` + alone)
	must(t, errOf(client.Compact(ctx, 3)))
	wantFindings(full + alone)
}

// A revision counts against the quota until a compaction, and a cluster revokes only so many leases a second.
func TestReadyUsesUpNoRevisionAndNoLease(t *testing.T) {
	t.Parallel()
	url, client := startOne(t)
	storefaults.StaysReady(t, url)
	leases, err := client.Leases(t.Context())
	must(t, err)
	if leases.Revision != 1 || len(leases.Leases) > 0 {
		t.Errorf("the revision is %d, and there are %d leases", leases.Revision, len(leases.Leases))
	}
}

func TestReadyTellsOfAUserWhoMayOnlyRead(t *testing.T) {
	t.Parallel()
	url, admin := startOne(t, "--bcrypt-cost=4")
	requireUser(t, admin, "other")
	root := connect(t, clientv3.Config{Endpoints: admin.Endpoints(), Username: "root", Password: "root-secret"})
	must(t, errOf(root.RoleGrantPermission(t.Context(), "app", "dedup:", "dedup;", clientv3.PermissionType(clientv3.PermRead))))
	g := storetest.Open(t, strings.Replace(url, "//", "//app:p%40ss@", 1)+"?timeout=2s")
	storefaults.IsNotReady(t, g, "permission denied")
}

func TestDrainsAndKeepsLocksShort(t *testing.T) {
	testserver.Slow(t)
	url, client := startOne(t)
	ctx, g := t.Context(), storetest.Open(t, url+"?timeout=30s")
	flooded := make(chan struct{})
	go func() {
		defer close(flooded)
		storetest.Flood(t, g, 2*time.Second)
	}()

	var longest time.Duration
	for last, i := false, 0; !last; i++ {
		select {
		case <-flooded:
			last = true
		default:
		}
		key := fmt.Sprint("probe-", i)
		must(t, errOf(g.Acquire(ctx, key)))
		won := time.Now()
		testserver.Eventually(t, "the lock to expire", func() error {
			asked := time.Now()
			_, err := g.Acquire(ctx, key)
			if errors.Is(err, dedup.ErrDuplicate) {
				longest = max(longest, asked.Sub(won))
			}
			return err
		})
	}
	if t.Logf("a 2 s lock was held for %v at most", longest); longest > 6*time.Second {
		t.Fail()
	}
	testserver.Eventually(t, "etcd to drain", func() error {
		keys, err := client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithCountOnly())
		must(t, err)
		leases, err := client.Leases(ctx)
		if err == nil && (keys.Count > 0 || len(leases.Leases) > 0) {
			err = fmt.Errorf("%d keys and %d leases are left", keys.Count, len(leases.Leases))
		}
		return err
	})
}
