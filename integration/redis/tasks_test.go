package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/redis"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

var errNoMail = errors.New("the mail failed")

// A shop is the world outside the processes. Its task charges a card, and then fails while the mail is down.
type shop struct {
	charges    atomic.Int32
	isMailDown atomic.Bool
	onCharge   func()
}

type payments = dedup.Task[string, string]

func (s *shop) on(t *testing.T, g *dedup.Guard, opts ...dedup.CallOption) *payments {
	t.Helper()
	task, err := dedup.NewTask(g, "pay", func(ctx context.Context, order string) (string, error) {
		_, err := dedup.Step(ctx, "charge", func(context.Context, dedup.StepInfo) (int32, error) {
			if s.onCharge != nil {
				s.onCharge()
			}
			return s.charges.Add(1), nil
		})
		if err == nil && s.isMailDown.Load() {
			err = errNoMail
		}
		return order, err
	}, opts...)
	storetest.Must(t, err)
	return task
}

// leaveOpen has a task accepted and charged for each key.
func (s *shop) leaveOpen(t *testing.T, task *payments, keys ...string) {
	t.Helper()
	s.isMailDown.Store(true)
	defer s.isMailDown.Store(false)
	for _, key := range keys {
		if result, err := task.Do(t.Context(), key, key); !result.Accepted || !errors.Is(err, errNoMail) {
			t.Fatalf("Do = %+v, %v", result, err)
		}
	}
}

func (s *shop) wantCharges(t *testing.T, want int) {
	t.Helper()
	if got := int(s.charges.Load()); got != want {
		t.Errorf("there were %d charges, want %d", got, want)
	}
}

func numbered(name string, count int) (keys []string) {
	for i := range count {
		keys = append(keys, name+strconv.Itoa(i))
	}
	return slices.Sorted(slices.Values(keys))
}

func pay(t *testing.T, task *payments, keys ...string) {
	t.Helper()
	for _, key := range keys {
		if result, err := task.Do(t.Context(), key, key); err != nil || result.Value != key {
			t.Fatalf("Do = %+v, %v", result, err)
		}
	}
}

func unfinished(t *testing.T, task *payments) (keys []string) {
	t.Helper()
	for pending, err := range task.Unfinished(t.Context()) {
		storetest.Must(t, err)
		keys = append(keys, pending.Key)
	}
	return slices.Sorted(slices.Values(keys))
}

func wantUnfinished(t *testing.T, task *payments, want ...string) {
	t.Helper()
	if got := unfinished(t, task); !slices.Equal(got, want) {
		t.Errorf("the unfinished tasks are %q, want %q", got, want)
	}
}

func resumeAll(t *testing.T, task *payments) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer stop()
	wg.Go(func() { _ = task.Resume(ctx, dedup.ResumeConfig{Every: 100 * time.Millisecond}) })
	testserver.Eventually(t, "Resume", func() error { return batchtest.Want(len(unfinished(t, task)) == 0) })
}

func TestACacheEvictsNoTask(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting("maxmemory-policy noeviction"))
	var s shop
	task := s.on(t, storetest.Open(t, "redis://"+server.Addr+"?retention=10m&timeout=1m"))
	s.leaveOpen(t, task, numbered("early open", 10)...)
	pay(t, task, numbered("early", 10)...) // these get a TTL, which the scan must take away
	server.Do("config", "set", "maxmemory-policy", "volatile-ttl")
	awaitProtection(t, server)
	s.leaveOpen(t, task, numbered("late open", 10)...)
	pay(t, task, numbered("late", 10)...)

	server.Flood(500)
	server.Do("config", "set", "maxmemory", "64mb") // so that no claim is refused
	wantUnfinished(t, task, slices.Concat(numbered("early open", 10), numbered("late open", 10))...)
	if indexed := server.Do("zcard", "dedup:expiries{3560}"); indexed != int64(20) {
		t.Errorf("%d records are due to expire, and 20 tasks are closed", indexed)
	}
	resumeAll(t, task)
	pay(t, task, slices.Concat(numbered("early", 10), numbered("late", 10), numbered("late open", 10))...)
	s.wantCharges(t, 40)
}

func TestOnlyAClosedTaskIsSwept(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting())
	var s shop
	task := s.on(t, storetest.Open(t, "redis://"+server.Addr+"?timeout=1m"), dedup.Retention(time.Second))
	s.leaveOpen(t, task, "open")
	pay(t, task, "closed")
	awaitKeys(t, "dedup:k/t*", 1, server)
	wantUnfinished(t, task, "open")
}

func TestAStaleEntryInTheIndexDeletesNoOpenTask(t *testing.T) {
	t.Parallel()
	// This store knows of no index, and the key's last task has left an entry there.
	server := testserver.StartRedis(t, evicting())
	unaware, key := openLister(t, "redis://"+server.Addr+"?allow_eviction=true"), taskKey(0)
	storetest.Must(t, storetest.ErrOf(unaware.Create(t.Context(), key, closedTask(1), time.Hour)))
	name := nameOn(server, key)
	server.Do("del", name)
	server.Do("zadd", "dedup:expiries{3560}", time.Now().Add(time.Hour).UnixMilli(), name)
	createTasks(t, unaware, 1)

	// The entry becomes due if it is still there, and then so does another record.
	server.Do("zadd", "dedup:expiries{3560}", "xx", 1, name)
	server.Do("zadd", "dedup:expiries{3560}", 2, "dedup:swept")
	server.Do("set", "dedup:swept", "v")
	storetest.Open(t, "redis://"+server.Addr)
	awaitKeys(t, "dedup:swept", 0, server)
	mustSwap(t, unaware, key, openTask(1), openTask(2), backend.Forever)
}

func TestAServerThatMayEvictAnyKeyAcceptsNoTask(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, evicting("maxmemory-policy allkeys-lru"))
	task := new(shop).on(t, storetest.New(t, redis.New(newClient(t, server.Addr), redis.Options{}), dedup.WithTimeout(time.Minute)))
	result, err := task.Do(t.Context(), "k", "k")
	if result.Accepted || !strings.Contains(fmt.Sprint(err), "set maxmemory-policy") || server.Do("dbsize") != int64(0) {
		t.Errorf("Do = %+v, %v", result, err)
	}
}

func TestTasksSurviveACrash(t *testing.T) {
	t.Parallel()
	alone := func(opts testserver.Options) func(*testing.T) (*testserver.Redis, string) {
		return func(t *testing.T) (*testserver.Redis, string) {
			server := testserver.StartRedis(t, opts)
			return server, "redis://" + server.Addr
		}
	}
	for name, c := range map[string]struct {
		start    func(*testing.T) (crashing *testserver.Redis, url string)
		snapshot bool
	}{
		"empty":                     {start: alone(testserver.Options{})},
		"evicting, with a snapshot": {start: alone(evicting()), snapshot: true},
		"a cluster's node": {start: func(t *testing.T) (*testserver.Redis, string) {
			cluster := testserver.StartRedisCluster(t, false, testserver.Options{})
			return cluster.Nodes[1], "redis+cluster://" + cluster.Hosts()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, url := c.start(t)
			var s shop
			writer := s.on(t, storetest.Open(t, url+"?timeout=1m"), dedup.Lease(time.Hour))
			other := s.on(t, storetest.Open(t, url+"?timeout=1m"))
			open, done := numbered("open", 20), numbered("done", 20)
			s.leaveOpen(t, writer, slices.Concat(done, []string{"cancelled"})...)
			if c.snapshot {
				server.Do("save")
			}
			s.leaveOpen(t, writer, open...)
			pay(t, writer, done...)
			storetest.Must(t, storetest.ErrOf(writer.Cancel(t.Context(), "cancelled")))

			s.onCharge = func() {
				restart(server)
				wantUnfinished(t, other, append(open, "running")...)
			}
			pay(t, writer, "running")
			s.onCharge = nil
			resumeAll(t, other)
			pay(t, other, slices.Concat(open, done)...)
			wantCancelled(t, other, "cancelled")
			s.wantCharges(t, 42)
		})
	}
}

func wantCancelled(t *testing.T, task *payments, key string) {
	t.Helper()
	_, err := task.Do(t.Context(), key, key)
	if final, ok := errors.AsType[*dedup.FinalError](err); !ok || final.Code != "cancelled" {
		t.Errorf("Do of a cancelled task = %v", err)
	}
}

// The first process runs no Resume, and makes no call between its failed attempts and the crash.
func TestATaskThatAnotherProcessHasClosedDoesNotComeBackOpen(t *testing.T) {
	t.Parallel()
	for name, snapshot := range map[string]bool{"empty": false, "with a snapshot in which it is open": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testserver.StartRedis(t, testserver.Options{})
			proxy := testserver.NewProxy(t, server.Addr)
			var s shop
			first := s.on(t, storetest.Open(t, "redis://"+proxy.Addr+"?timeout=1m"))
			s.leaveOpen(t, first, "cancelled", "finished", "open")
			if snapshot {
				server.Do("save")
			}

			operator := storetest.Open(t, "redis://"+server.Addr+"?timeout=1m")
			storetest.Must(t, storetest.ErrOf(s.on(t, operator).Cancel(t.Context(), "cancelled")))
			pay(t, s.on(t, operator), "finished")
			storetest.Must(t, operator.Close())

			var polls atomic.Int32
			proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
				polls.Add(int32(bytes.Count(chunk, []byte("\r\ninfo\r\n"))))
				return chunk
			})
			testserver.Eventually(t, "a whole poll", func() error { return batchtest.Want(polls.Load() >= 4) })
			restart(server)

			wantUnfinished(t, first, "open")
			wantCancelled(t, first, "cancelled")
			pay(t, first, "finished", "open")
			s.wantCharges(t, 3)
		})
	}
}

func TestWithoutItsReplicaATaskIsNeitherCreatedNorClosed(t *testing.T) {
	t.Parallel()
	primary, replica := startPair(t, testserver.Options{})
	store := openLister(t, "redis://"+primary.Addr)
	testserver.Eventually(t, "the replica", func() error { return storetest.ErrOf(store.Get(t.Context(), taskKey(0))) })
	keys := createTasks(t, store, 1)
	replica.Freeze()
	defer replica.Thaw()
	_, created := store.Create(t.Context(), taskKey(1), openTask(1), backend.Forever)
	mustSwap(t, store, keys[0], openTask(1), openTask(2), backend.Forever)
	_, closed := store.Swap(t.Context(), keys[0], openTask(2), closedTask(3), time.Hour)
	for _, err := range []error{created, closed} {
		if !strings.Contains(fmt.Sprint(err), "replica") {
			t.Errorf("a write that no replica has gave %v", err)
		}
	}
}

// A failover could lose a step's result, and another attempt would then get a different one.
func TestWithoutItsReplicaATasksStepsAreStoredAndNotReportedAsFinished(t *testing.T) {
	t.Parallel()
	t.Run("written whole", func(t *testing.T) { withholdsSteps(t, "") })
	t.Run("patched", func(t *testing.T) { withholdsSteps(t, strings.Repeat("i", taskInput)) })
}

func withholdsSteps(t *testing.T, input string) {
	t.Parallel()
	for name, fault := range map[string]struct {
		begin, end func(primary, replica *testserver.Redis)
	}{
		"the replica is frozen": {
			func(_, replica *testserver.Redis) { replica.Freeze() },
			func(_, replica *testserver.Redis) { replica.Thaw() },
		},
		"WAIT is forbidden": {
			func(primary, _ *testserver.Redis) { primary.Do("acl", "setuser", "default", "-wait") },
			func(primary, _ *testserver.Redis) { primary.Do("acl", "setuser", "default", "+wait") },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary, replica := startPair(t, testserver.Options{})
			g := storetest.Open(t, "redis://"+primary.Addr+"?timeout=3s")
			var runs atomic.Int64
			var errOuter, errInner error

			// The inner step finishes while the outer one is running, so that two results are withheld in turn.
			task, err := dedup.NewTask(g, "pay", func(ctx context.Context, _ string) (int64, error) {
				_, errOuter = dedup.Step(ctx, "outer", func(context.Context, dedup.StepInfo) (int64, error) {
					_, errInner = dedup.Step(ctx, "inner", func(context.Context, dedup.StepInfo) (int64, error) {
						if runs.Load() == 0 {
							fault.begin(primary, replica)
						}
						return runs.Add(1), nil
					})
					if runs.Load() == 0 {
						return 0, errInner
					}
					return runs.Add(1), nil
				})
				return 0, errors.Join(errOuter, errInner)
			})
			storetest.Must(t, err)
			do := func() error { return storetest.ErrOf(task.Do(t.Context(), "k", input)) }
			testserver.Eventually(t, "the steps' runs", func() error {
				err := do()
				if runs.Load() > 0 {
					return nil
				}
				return err
			})
			fault.end(primary, replica)
			for _, err := range []error{errInner, errOuter} {
				if !errors.Is(err, dedup.ErrUnavailable) || !errors.Is(err, dedup.ErrUnknownOutcome) {
					t.Errorf("a result that no replica has gave %v", err)
				}
			}

			// An attempt that could not store its end would count as a death.
			testserver.Eventually(t, "the attempt's error", func() error {
				for pending, err := range task.Unfinished(t.Context()) {
					return errors.Join(err, batchtest.Want(strings.Contains(pending.LastError, "replica")))
				}
				return errors.New("the task is not listed")
			})
			errInner = nil
			testserver.Eventually(t, "the task's end", do)
			if runs.Load() != 2 {
				t.Errorf("the two steps ran %d times, though the primary has their results", runs.Load())
			}
		})
	}
}
