package redis_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestEveryAnswerButADeletesWaitsForReplicas(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{}) // which has no replica
	ctx, store, value := t.Context(), storetest.OpenStore(t, "redis://"+server.Addr+"?min_replicas=1"), []byte("v")
	for key, call := range map[string]func(key string) error{
		"create": func(key string) error { return storetest.ErrOf(store.Create(ctx, key, value, time.Hour)) },
		"swap":   func(key string) error { return storetest.ErrOf(store.Swap(ctx, key, value, []byte("w"), time.Hour)) },
		"get":    func(key string) error { return storetest.ErrOf(store.Get(ctx, key)) },
		"fence":  func(key string) error { return storetest.ErrOf(store.Fence(ctx, key, value)) },
	} {
		// One after another, or a call could wait merely because it shares a batch.
		server.Do("set", key, value)
		if err := call(key); err == nil || !strings.Contains(err.Error(), "min_replicas is 1") {
			t.Errorf("%s = %v", key, err)
		}
	}
}

// Each Guard that makes a claim here is closed before the failover, so that none restores it.
func TestAFailoverLosesOnlyWhatNoReplicaConfirmed(t *testing.T) {
	t.Parallel()
	deployment := testserver.StartRedisSentinel(t, testserver.Options{Network: testserver.NewNetwork(t, 0)})
	primary, replica := deployment.Nodes[0], deployment.Nodes[1]
	ctx, url := t.Context(), "redis+sentinel://"+deployment.Hosts()+"/main?lock_ttl=1h&timeout=2s"
	survivor, trusting := storetest.Open(t, url), storetest.Open(t, url+"&min_replicas=0")
	byDefault, strict := storetest.Open(t, url), storetest.Open(t, url+"&min_replicas=1")
	testserver.Eventually(t, "a claim", func() error { return storetest.ErrOf(byDefault.Acquire(ctx, "replicated")) })

	// This holds the failover back until the claims have been made.
	for _, s := range deployment.Sentinels {
		s.Freeze()
	}
	primary.Isolate()
	storetest.Must(t, storetest.ErrOf(trusting.Acquire(ctx, "acknowledged")))
	for _, g := range []*dedup.Guard{byDefault, strict} {
		// Its retries find the claim in place, and must not take that for a win.
		if _, err := g.Acquire(ctx, rand.Text()); !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), "min_replicas") {
			t.Errorf("a claim that no replica has gave %v", err)
		}
	}
	storetest.Must(t, errors.Join(trusting.Close(), byDefault.Close(), strict.Close()))

	primary.Kill()
	for _, s := range deployment.Sentinels {
		s.Thaw()
	}
	testserver.Eventually(t, "the failover", func() error { return survivor.Ping(ctx) })
	if !replica.IsLeader() {
		t.Fatal("the replica was not promoted")
	}
	if _, err := survivor.Acquire(ctx, "acknowledged"); err != nil {
		t.Errorf("with min_replicas=0 the failover should have lost the claim: %v", err)
	}
	if _, err := survivor.Acquire(ctx, "replicated"); !errors.Is(err, dedup.ErrDuplicate) {
		t.Errorf("the claim that a replica confirmed is gone: %v", err)
	}
}

// startPair starts a primary and a replica that nobody promotes but the test.
func startPair(t testing.TB, opts testserver.Options) (primary, replica *testserver.Redis) {
	primary, replica = testserver.StartRedis(t, opts), testserver.StartRedis(t, opts)
	host, port, _ := strings.Cut(primary.Addr, ":")
	replica.Do("replicaof", host, port)
	testserver.Eventually(t, "the replica to confirm", func() error {
		conn := primary.Admin.Conn()
		defer conn.Close()
		conn.Set(t.Context(), "probe", 1, time.Millisecond)
		// WAIT also succeeds at offset 0, before anything is replicated.
		confirmed := conn.Wait(t.Context(), 1, 100*time.Millisecond).Val() == 1
		return batchtest.Want(confirmed && !strings.Contains(conn.Info(t.Context(), "replication").Val(), ",offset=0,"))
	})
	return primary, replica
}

func TestWithoutItsReplicaOnlyRunningWorkGoesOn(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	ctx, g := t.Context(), storetest.Open(t, "redis://"+primary.Addr+"?timeout=2s")
	token, err := g.Issue(ctx, "ann")
	storetest.Must(t, errors.Join(err, g.Transition(ctx, "order", "", "new")))
	lock, err := g.Acquire(ctx, "lock", dedup.TTL(time.Hour))
	storetest.Must(t, err)

	var diedAt time.Time
	result, err := dedup.Do(ctx, g, "running", func(ctx context.Context) (int, error) {
		replica.Freeze() // so it stays connected, as far as the primary knows
		diedAt = time.Now()
		for name, err := range map[string]error{
			"Consume":    g.Consume(t.Context(), "ann", token),
			"Acquire":    storetest.ErrOf(g.Acquire(t.Context(), "new")),
			"Transition": g.Transition(t.Context(), "order", "new", "paid"),
		} {
			if !errors.Is(err, dedup.ErrUnavailable) || !strings.Contains(err.Error(), "replica") {
				t.Errorf("%s without the replica = %v", name, err)
			}
		}
		storetest.Must(t, errors.Join(lock.Extend(ctx, 2*time.Hour), storetest.ErrOf(dedup.Fence(ctx))))
		return dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { return 1, nil })
	}, dedup.Resumable())
	storetest.Must(t, errors.Join(err, result.RecordErr))

	storefaults.Recovers(t, g)
	if waited := time.Since(diedAt); waited < 25*time.Second || waited > 40*time.Second {
		t.Errorf("new calls went on without the replica after %v", waited)
	}
}

// In a Cluster a call's claim and its journal may be on two primaries, so a confirmed claim says nothing of the journal's.
func TestNoCallBeginsItsStepsOnAPrimaryWithoutItsReplica(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, true, testserver.Options{})
	g := storetest.Open(t, "redis+cluster://"+cluster.Hosts()+"?timeout=2s")
	for i := range 60 { // so that the store has seen each primary with its replica
		storetest.Must(t, storetest.ErrOf(g.Acquire(t.Context(), fmt.Sprint(i))))
	}
	cluster.Nodes[3].Freeze() // the replica of the first primary

	var begun atomic.Int64
	var calls sync.WaitGroup
	charge := func(context.Context, dedup.StepInfo) (int, error) {
		begun.Add(1)
		return 0, errors.New("the journal stays")
	}
	for i := range 60 {
		calls.Go(func() {
			_, _ = dedup.Do(t.Context(), g, fmt.Sprint(i), func(ctx context.Context) (int, error) { return dedup.Step(ctx, "charge", charge) }, dedup.Resumable())
		})
	}
	calls.Wait()

	replicated := 0
	for _, primary := range cluster.Nodes[1:3] {
		replicated += len(primary.Do("keys", "dedup:j:*").([]any))
	}
	if got := int(begun.Load()); got == 0 || got > replicated {
		t.Errorf("%d steps began, and %d journals are on primaries with a replica", got, replicated)
	}
}

func TestCallsGoOnWhenTheReplicaIsBack(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	g := storetest.Open(t, "redis://"+primary.Addr+"?timeout=1s")
	for range 2 {
		replica.Freeze()
		if _, err := g.Acquire(t.Context(), rand.Text()); !errors.Is(err, dedup.ErrUnavailable) {
			t.Fatalf("Acquire without the replica = %v", err)
		}
		replica.Thaw()
		storefaults.Recovers(t, g)
	}
}

func TestAServerWithoutReplicasIsNeverAskedToWait(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	runsOnce(t, storetest.Open(t, "redis://"+server.Addr), "k")
	if stats := fmt.Sprint(server.Do("info", "commandstats")); strings.Contains(stats, "cmdstat_wait") || strings.Contains(stats, "cmdstat_z") {
		t.Errorf("the server has run %s", stats)
	}
}

func TestAServerThatRefusesToWaitIsNamed(t *testing.T) {
	t.Parallel()
	primary, _ := startPair(t, testserver.Options{Config: []string{strings.Replace(aclUser, " +wait", "", 1)}})
	url := "redis://app:app-secret@" + primary.Addr + "?timeout=1s"
	storetest.OpenFails(t, dedup.ErrUnavailable, map[string]string{url: "min_replicas=0"})
	runsOnce(t, storetest.Open(t, url+"&min_replicas=0"), "k")
}
