package redis_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

// claimErrors is a hook that collects the errors that the client has seen in the replies to claims.
type claimErrors struct {
	mu   sync.Mutex
	errs []error
}

func (*claimErrors) DialHook(next goredis.DialHook) goredis.DialHook { return next }

func (c *claimErrors) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook {
	return func(ctx context.Context, command goredis.Cmder) error {
		err := next(ctx, command)
		c.note(command, err)
		return err
	}
}

func (c *claimErrors) ProcessPipelineHook(next goredis.ProcessPipelineHook) goredis.ProcessPipelineHook {
	return func(ctx context.Context, commands []goredis.Cmder) error {
		err := next(ctx, commands)
		c.note(commands[0], commands[0].Err())
		return err
	}
}

func (c *claimErrors) note(command goredis.Cmder, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && strings.Contains(fmt.Sprint(command.Args()), "claimed") {
		c.errs = append(c.errs, err)
	}
}

func (c *claimErrors) all() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errs
}

// storeWithBareClaims returns a store that has seen a script run, so that its next claim is a bare SET.
func storeWithBareClaims(t *testing.T, server *testserver.Redis, protocol int, opts redis.Options) (*redis.Store, *claimErrors) {
	t.Helper()
	client := goredis.NewClient(&goredis.Options{Addr: server.Addr, Protocol: protocol, MaxRetries: -1})
	t.Cleanup(func() { _ = client.Close() })
	seen := new(claimErrors)
	client.AddHook(seen)
	store := redis.New(client, opts)
	t.Cleanup(func() { _ = store.Close() })
	storetest.Must(t, storetest.ErrOf(store.Get(t.Context(), "first")))
	return store, seen
}

func TestAClaimIsNoErrorToTheClientWhetherItWinsOrLoses(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	for _, protocol := range []int{2, 3} {
		store, seen := storeWithBareClaims(t, server, protocol, redis.Options{})
		// These values look like parts of a reply.
		for i, value := range []string{"v", "\r\n", "\r\nv\r\n\r\n", "$-1\r\n", "_", "-ERR", strings.Repeat("v", 100_000)} {
			key := fmt.Sprint("claimed-", protocol, "-", i)
			for _, offered := range []string{value, "a rival's"} {
				current, err := store.Create(t.Context(), key, []byte(offered), time.Hour)
				if string(current) != value || err != nil {
					t.Errorf("in RESP%d, Create of %.20q = %.20q, %v, want %.20q", protocol, offered, current, err, value)
				}
			}
		}
		if errs := seen.all(); len(errs) > 0 {
			t.Errorf("in RESP%d, the client has seen %v", protocol, errs)
		}
	}
}

// By this error the client knows to leave the connection, and to look for the new primary.
func TestTheClientSeesThatAReplicaRefusesAClaim(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string]redis.Options{"alone": {MinReplicas: -1}, "with WAIT": {MinReplicas: 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, _ := startPair(t, testserver.Options{})
			store, seen := storeWithBareClaims(t, server, 2, opts)
			host, port, _ := strings.Cut(testserver.DeadAddr(t), ":")
			server.Do("replicaof", host, port)

			if current, err := store.Create(t.Context(), "claimed", []byte("v"), time.Hour); !goredis.IsReadOnlyError(err) {
				t.Errorf("Create = %q, %v", current, err)
			}
			if errs := seen.all(); len(errs) != 1 || !goredis.IsReadOnlyError(errs[0]) {
				t.Errorf("the client has seen %v", errs)
			}
		})
	}
}

func TestAClaimFollowsASlotThatIsBeingMoved(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	store := storetest.OpenStore(t, "redis+cluster://"+cluster.Hosts())
	claim := func(value string) (string, error) {
		current, err := store.Create(t.Context(), "claimed", []byte(value), time.Hour)
		return string(current), err
	}
	storetest.Must(t, storetest.ErrOf(claim("first"))) // This is a script, so the next claim is a bare SET.
	holder := slices.IndexFunc(cluster.Nodes, func(node *testserver.Redis) bool { return len(node.Do("keys", "claimed*").([]any)) > 0 })
	from, to := cluster.Nodes[holder], cluster.Nodes[(holder+1)%len(cluster.Nodes)]
	name := from.Do("keys", "claimed*").([]any)[0]
	slot := migrateKey(from, to, name)

	if current, err := claim("second"); current != "first" || err != nil {
		t.Errorf("after ASK, Create = %q, %v", current, err)
	}

	for i := 0; len(from.Do("keys", "other-*").([]any)) == 0; i++ { // After a script has run there, a claim is a bare SET again.
		storetest.Must(t, storetest.ErrOf(store.Create(t.Context(), fmt.Sprint("other-", i), []byte("v"), time.Hour)))
	}
	for _, node := range []*testserver.Redis{to, from} {
		node.Do("cluster", "setslot", slot, "node", to.Do("cluster", "myid"))
	}
	testserver.Eventually(t, "the new layout", func() error {
		current, err := claim("third")
		if err == nil && current != "first" {
			t.Errorf("after MOVED, Create = %q", current)
		}
		return err
	})
}

// swallowsSets is a hook that runs no SET, and reports no error for it.
type swallowsSets struct{ *claimErrors }

func (swallowsSets) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook {
	return func(ctx context.Context, command goredis.Cmder) error {
		if command.Name() == "set" {
			return nil
		}
		return next(ctx, command)
	}
}

func TestAClaimThatAHookSwallowsIsNoWin(t *testing.T) {
	t.Parallel()
	client := newClient(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	client.AddHook(swallowsSets{new(claimErrors)})
	store := redis.New(client, redis.Options{})
	defer store.Close()
	storetest.Must(t, storetest.ErrOf(store.Get(t.Context(), "first"))) // This is a script, so the claim is a bare SET.
	if current, err := store.Create(t.Context(), "claimed", []byte("v"), time.Hour); err == nil {
		t.Errorf("Create = %q", current)
	}
}
