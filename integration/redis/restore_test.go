package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func restart(server *testserver.Redis) {
	server.Kill()
	server.Start()
}

func lossesOf(options *[]dedup.Option) <-chan dedup.Event {
	losses := make(chan dedup.Event, 10)
	*options = append(*options, dedup.WithObserver(func(_ context.Context, e dedup.Event) {
		if e.Op == dedup.OpRestore {
			losses <- e
		}
	}))
	return losses
}

// One Guard writes, and is then idle. Another asks at once when the server is back.
func TestEachKindOfRecordSurvivesACrash(t *testing.T) {
	for name, c := range map[string]struct {
		opts     testserver.Options
		snapshot bool
		client   string
	}{
		"empty":          {client: "from a URL"},
		"borrowed":       {client: "borrowed"},
		"older snapshot": {client: "from a URL", snapshot: true},
		"evicting":       {client: "from a URL", snapshot: true, opts: evicting()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, c.opts)
			options := []dedup.Option{dedup.WithLockTTL(time.Hour), dedup.WithTimeout(time.Minute), dedup.WithLease(time.Hour)}
			ctx, asker := t.Context(), storetest.New(t, clients[c.client](t, server.Addr), options...)
			losses := lossesOf(&options)
			writer := storetest.New(t, clients[c.client](t, server.Addr), options...)
			storetest.Must(t, asker.Ping(ctx))

			token, err := writer.Issue(ctx, "ann")
			storetest.Must(t, errors.Join(err, writer.Transition(ctx, "order", "", "new")))
			released, err := writer.Acquire(ctx, "released")
			storetest.Must(t, err)
			charges := 0
			pay := func(g *dedup.Guard, failure error) error {
				return storetest.ErrOf(g.Once(ctx, "steps", func(ctx context.Context) error {
					_, err := dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int, error) { charges++; return 1, nil })
					return errors.Join(err, failure)
				}, dedup.Resumable()))
			}
			_, err = dedup.Do(ctx, writer, "done", func(context.Context) (string, error) {
				if c.snapshot {
					server.Do("save")
				}
				return "first", nil
			})
			storetest.Must(t, errors.Join(err, writer.Consume(ctx, "ann", token), writer.Transition(ctx, "order", "new", "paid"),
				released.Release(ctx), storetest.ErrOf(writer.Acquire(ctx, "held"))))
			if pay(writer, errors.New("the mail failed")) == nil {
				t.Fatal("the first attempt has not failed")
			}

			for range 2 { // what was restored is restored again
				restart(server)
				if err := asker.Consume(ctx, "ann", token); !errors.Is(err, dedup.ErrDuplicate) {
					t.Errorf("the used token gave %v", err)
				}
				if result, err := dedup.Do(ctx, asker, "done", func(context.Context) (string, error) { return "second", nil }); result.Value != "first" {
					t.Errorf("the finished call gave %+v, %v", result, err)
				}
				if err := asker.Transition(ctx, "order", "new", "paid"); !errors.Is(err, dedup.ErrDuplicate) {
					t.Errorf("the step that was taken gave %v", err)
				}
				if _, err := asker.Acquire(ctx, "held"); !errors.Is(err, dedup.ErrDuplicate) {
					t.Errorf("the lock that is held gave %v", err)
				}
				if loss := <-losses; loss.Outcome != dedup.OutcomeDataLost || !strings.Contains(loss.Err.Error(), "has restored "+map[bool]string{false: "5", true: "6"}[c.snapshot]) {
					t.Errorf("the observer heard %+v", loss)
				}
			}
			storetest.Must(t, errors.Join(storetest.ErrOf(asker.Acquire(ctx, "released")), pay(asker, nil)))
			if charges != 1 {
				t.Errorf("the step ran %d times", charges)
			}
			if ttl := server.Do("ttl", server.Do("keys", "dedup:t:*").([]any)[0]).(int64); (ttl == -1) != (c.opts.Config != nil) || ttl > 360 {
				t.Errorf("the used token's TTL is %d", ttl)
			}
		})
	}
}

func TestRunningWorkKeepsItsKeyThroughACrash(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	var log bytes.Buffer
	options := []dedup.Option{dedup.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))}
	losses := lossesOf(&options)
	url := "redis://" + server.Addr + "?timeout=1m"
	g, rival := storetest.Open(t, url, options...), storetest.Open(t, url)
	result, err := dedup.Do(t.Context(), g, "k", func(ctx context.Context) (string, error) {
		restart(server)
		// This is sent before anything is restored, and needs the claim.
		_, err := dedup.Fence(ctx)
		if _, err := rival.Once(t.Context(), "k", storetest.Nothing); !errors.Is(err, dedup.ErrInFlight) {
			t.Errorf("a duplicate gave %v", err)
		}
		return "first", errors.Join(err, ctx.Err())
	}, dedup.Lease(time.Hour))
	storetest.Must(t, errors.Join(err, result.RecordErr))
	runsOnce(t, rival, "k")
	<-losses
	if !strings.Contains(log.String(), "has lost records") {
		t.Errorf("the log has %q", &log)
	}
}

func TestAProcessThatStartsAfterTheCrashWaitsToo(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	url := "redis://" + server.Addr + "?timeout=1m"
	runs(t, storetest.Open(t, url), "k", 10)
	restart(server)
	for deadline := time.Now().Add(time.Minute); server.Admin.Ping(t.Context()).Err() != nil && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	if again := runs(t, storetest.Open(t, url), "k", 10); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

// wantGrace fails the test if the other processes had less than their two seconds.
func wantGrace(t *testing.T, since time.Time) {
	t.Helper()
	if waited := time.Since(since); waited < 2*time.Second {
		t.Errorf("the other processes had only %v to restore their records", waited)
	}
}

func TestAProcessWaitsForAServerThatMayHaveJustLoadedItsData(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	if server.IsBefore("7.0") {
		t.Skip("before Redis 7, INFO does not say what was loaded")
	}
	server.Do("set", "theirs", 1)
	server.Do("save")
	restart(server)
	time.Sleep(3 * time.Second) // to a process that starts now, this is like a slow load
	startedAt := time.Now()
	storetest.Open(t, "redis://"+server.Addr+"?timeout=1m")
	wantGrace(t, startedAt)
}

func TestAProcessThatStartsIsToldOfANewServerByTheOthers(t *testing.T) {
	t.Parallel()
	successor, old := testserver.StartRedis(t, testserver.Options{}), testserver.StartRedis(t, testserver.Options{})
	storetest.Open(t, "redis://"+successor.Addr+"?timeout=1m") // after which it is no longer young
	proxy, announced := announcing(t, successor)
	address := newMovingAddress(old.Addr)
	storetest.Must(t, guardAt(t, address, redis.Options{}).Ping(t.Context()))
	address.Store(proxy)
	killedAt := time.Now()
	old.Kill()
	testserver.Eventually(t, "the flag", func() error { return batchtest.Want(announced.Load()) })
	testserver.Eventually(t, "the flag to stand", func() error {
		return batchtest.Want(successor.Do("exists", "dedup:restarted") == int64(1) || time.Since(killedAt) > 2*time.Second)
	})
	storetest.Open(t, "redis://"+successor.Addr+"?timeout=1m")
	wantGrace(t, killedAt)
}

// announcing puts a proxy before a server, and notes when a process raises the flag for a restart.
func announcing(t *testing.T, server *testserver.Redis) (addr string, announced *atomic.Bool) {
	proxy, announced := testserver.NewProxy(t, server.Addr), new(atomic.Bool)
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if bytes.Contains(chunk, []byte("dedup:restarted\r\n$1\r\n1")) {
			announced.Store(true)
		}
		return chunk
	})
	return proxy.Addr, announced
}

func TestAnAddressThatMovesBackIsRestoredToo(t *testing.T) {
	t.Parallel()
	first, second := testserver.StartRedis(t, testserver.Options{}), testserver.StartRedis(t, testserver.Options{})
	address := newMovingAddress(first.Addr)
	g := guardAt(t, address, redis.Options{})
	storetest.Must(t, g.Ping(t.Context()))
	address.Store(second.Addr)
	first.Do("client", "kill", "type", "normal")
	runs(t, g, "k", 10)
	address.Store(first.Addr)
	second.Kill()
	time.Sleep(time.Second) // so that the timer is the first to connect
	if again := runs(t, g, "k", 10); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

func TestAClientThatDialsPastOurHookIsRestoredInTime(t *testing.T) {
	t.Parallel()
	old, successor := testserver.StartRedis(t, testserver.Options{}), testserver.StartRedis(t, testserver.Options{})
	address := newMovingAddress(old.Addr)
	client := goredis.NewClient(&goredis.Options{Dialer: address.dial})
	defer client.Close()
	g := storetest.New(t, redis.New(client.WithTimeout(time.Minute), redis.Options{}), dedup.WithTimeout(time.Minute))
	runs(t, g, "k", 10)
	address.Store(successor.Addr)
	old.Kill()
	if again := runs(t, g, "k", 10); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

func TestAProxyThatAsksItsShardsInTurnIsNoCrashWithoutEnd(t *testing.T) {
	t.Parallel()
	proxy := testserver.NewProxy(t, testserver.StartRedis(t, testserver.Options{}).Addr)
	var infos atomic.Int32
	firstDigit := regexp.MustCompile(`run_id:.`)
	proxy.FilterReplies(func(_ *testserver.Conn, chunk []byte) []byte {
		return firstDigit.ReplaceAllFunc(chunk, func([]byte) []byte { return fmt.Append(nil, "run_id:", infos.Add(1)%3) })
	})
	g := storetest.Open(t, "redis://"+proxy.Addr+"?timeout=20s")
	testserver.Eventually(t, "each shard to have answered twice", func() error { return batchtest.Want(infos.Load() > 8) })
	runsOnce(t, g, "k")
}

func TestNewCallsWaitWhileAnotherProcessIsRestoring(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	proxy := testserver.NewProxy(t, server.Addr)
	writer, asker := storetest.Open(t, "redis://"+proxy.Addr), storetest.Open(t, "redis://"+server.Addr+"?timeout=1m")
	const chunks, chunk = 25, 256
	runs(t, writer, "k", chunks*chunk)
	// At this pace, the oldest records are back long after the grace is over.
	proxy.FilterRequests(func(_ *testserver.Conn, request []byte) []byte {
		if bytes.Contains(request, []byte("dedup:restoring")) {
			time.Sleep(150 * time.Millisecond)
		}
		return request
	})
	restart(server)
	if again := runs(t, asker, "k", 10); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

func TestWhatTheServerHasKeptIsLeftAlone(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"appendonly yes", "appendfsync always"}})
	var options []dedup.Option
	losses := lossesOf(&options)
	url := "redis://" + server.Addr + "?timeout=1m"
	g, operator := storetest.Open(t, url, options...), storetest.Open(t, url)
	runs(t, g, "k", 10)
	storetest.Must(t, operator.Forget(t.Context(), "k3"))
	// A write shows what has survived only once its process has seen the same server afterwards.
	time.Sleep(3 * time.Second)
	restart(server)
	if again := runs(t, g, "k", 10); again != 1 || len(losses) > 0 {
		t.Errorf("%d calls ran again, where one was forgotten, and %d losses were reported", again, len(losses))
	}
}

func TestOnlyTheLatestWritesAreKept(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{})
	url := "redis://" + server.Addr + "?timeout=1m&restore_mb="
	g, forgetful := storetest.Open(t, url+"1"), storetest.Open(t, url+"0&namespace=forgetful")
	runs(t, forgetful, "k", 1)
	pay := func(key int) (ran bool) {
		result, err := dedup.Do(t.Context(), g, strconv.Itoa(key), func(context.Context) ([]byte, error) { return make([]byte, 300<<10), nil })
		storetest.Must(t, err)
		return result.Ran
	}
	for key := range 4 {
		pay(key)
	}
	restart(server)
	if pay(3) || pay(2) || pay(1) || !pay(0) || runs(t, forgetful, "k", 1) != 1 {
		t.Error("the records that came back are not the three that fit")
	}
}

func TestAClusterRestoresTheNodeThatHasCrashed(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
	url := "redis+cluster://" + cluster.Hosts() + "?timeout=1m"
	writer, asker := storetest.Open(t, url), storetest.Open(t, url)
	runs(t, writer, "k", 100)
	runs(t, asker, "k", 100)
	node, refusedAt := cluster.Nodes[1], time.Now()
	restart(node)
	// The node refuses calls for its first two seconds, which must not count as the grace.
	testserver.Eventually(t, "the node to serve", func() error {
		askedAt := time.Now()
		serves := strings.Contains(node.Admin.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		if !serves {
			refusedAt = askedAt
		}
		return batchtest.Want(serves)
	})
	if again := runs(t, asker, "k", 100); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
	wantGrace(t, refusedAt)
}

func TestAnIdleProcessRestoresAClustersNewPrimary(t *testing.T) {
	t.Parallel()
	cluster := testserver.StartRedisCluster(t, true, testserver.Options{Network: testserver.NewNetwork(t, 0)})
	var options []dedup.Option
	losses := lossesOf(&options)
	url := "redis+cluster://" + cluster.Hosts() + "?timeout=1m&min_replicas=0"
	writer := storetest.Open(t, url, options...)
	replica := cluster.Nodes[3]
	replica.Isolate()
	runs(t, writer, "k", 100)
	cluster.Nodes[0].Kill()
	replica.Do("cluster", "failover", "takeover")
	replica.Rejoin()
	testserver.Eventually(t, "the restoration", func() error { return batchtest.Want(len(losses) > 0) })
	if again := runs(t, writer, "k", 100); again > 0 {
		t.Errorf("%d calls ran again", again)
	}
}

// A managed service moves its address to the new primary, and leaves the old connections open.
func TestAnIdleProcessFollowsAnAddressThatMoves(t *testing.T) {
	t.Parallel()
	old, successor := testserver.StartRedis(t, testserver.Options{}), testserver.StartRedis(t, testserver.Options{})
	address := newMovingAddress(old.Addr)
	client := goredis.NewClient(&goredis.Options{Dialer: address.dial})
	defer client.Close()
	g := storetest.New(t, redis.New(client, redis.Options{}))
	storefaults.Recovers(t, g)
	runs(t, g, "k", 9)

	address.Store(successor.Addr)
	host, port, _ := strings.Cut(testserver.DeadAddr(t), ":")
	old.Do("replicaof", host, port)
	awaitKeys(t, "dedup:d:*", 10, successor)
}

type movingAddress struct{ atomic.Value }

func newMovingAddress(first string) *movingAddress {
	a := new(movingAddress)
	a.Store(first)
	return a
}

func (a *movingAddress) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, a.Load().(string))
}

func TestAfterAFailoverThatLostNothingTheNewPrimaryServesAtOnce(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	address := newMovingAddress(primary.Addr)
	g := guardAt(t, address, redis.Options{})
	runs(t, g, "k", 10)
	time.Sleep(3 * time.Second) // or the replica would look as if it had just restarted

	successor, announced := announcing(t, replica)
	primary.Kill()
	replica.Do("replicaof", "no", "one")
	address.Store(successor)
	if ran := runs(t, g, "k", 11); ran != 1 || announced.Load() {
		t.Errorf("%d calls ran, of which one is new; they waited as after a crash: %v", ran, announced.Load())
	}
}
