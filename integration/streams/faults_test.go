package dedupredis_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/dedupredis"
)

func TestLostReplies(t *testing.T) {
	onOneServer(t, map[string]func(*rig){
		"of a read": func(r *rig) {
			r.add("precious")
			filter, wasCut := cutOnce("precious", func() {})
			r.viaProxy().FilterReplies(filter)
			r.start(r.count)
			r.tally.Await(r.T, "precious")
			if !wasCut() {
				r.Error("no reply was lost")
			}
		},

		"of a takeover": func(r *rig) {
			r.createGroup()
			r.addPending("dead", forever, "precious")
			filter, wasCut := cutOnce("precious", func() {})
			r.viaProxy().FilterReplies(filter)
			r.start(r.count)
			r.tally.Await(r.T, "precious")
			if !wasCut() {
				r.Error("no reply was lost")
			}
		},

		"of a read just before a stop": func(r *rig) {
			r.add("precious")
			ctx, cancel := context.WithCancel(r.Context())
			filter, _ := cutOnce("precious", cancel)
			r.viaProxy().FilterReplies(filter)
			r.must(r.consumer(r.count)(ctx))
			if rows := r.pending(); len(rows) != 1 || rows[0].Idle < forever {
				r.Errorf("the entry was not handed back: %+v", rows)
			}
		},

		"an acknowledgement that never arrives is made up for": func(r *rig) {
			r.useGuard()
			r.add("a")
			proxy := testserver.NewProxy(r.T, r.addr)
			r.connect(redis.Options{Addr: proxy.Addr, MaxRetries: -1})
			filter, _ := cutOnce("\r\nxack\r\n", func() {})
			proxy.FilterRequests(filter)
			r.start(r.count)
			r.awaitLog("was not settled")
			r.awaitPending(0)
			r.tally.Await(r.T, "a")
		},
	})
}

func TestAnEntryIDThatIsGivenOutAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, testserver.StartRedis(t, testserver.Options{}))
	r.useGuard()
	r.do("xadd", r.stream, "1-1", mq.IDHeader, "old", "body", "old")
	goOn := make(chan struct{})
	r.start(func(ctx context.Context, entry redis.XMessage) error {
		_ = r.count(ctx, entry)
		select {
		case <-goOn:
		case <-t.Context().Done():
		}
		return nil
	})
	r.tally.Await(t, "old")
	// This is what a consumer sees of a failover that drops an entry, if the producer numbers them.
	r.do("eval", `redis.call('DEL', KEYS[1])
		redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], 0, 'MKSTREAM')
		return redis.call('XADD', KEYS[1], '1-1', 'Dedup-Id', 'new', 'body', 'new')`, 1, r.stream, rigGroup)
	r.add("witness")
	r.tally.Await(t, "witness")
	close(goOn)
	r.awaitPending(0)
	r.tally.Await(t, "old", "new")
}

func TestOutagesAreOutlasted(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t, testserver.Options{Config: []string{"appendonly yes", "appendfsync always"}})
	r := newRig(t, server)
	r.viaProxy() // after refused dials, the client would keep a goroutine beyond its Close
	failures := func() int { return strings.Count(r.log.String(), "cannot read from Redis") }
	restart := func(meanwhile func()) {
		before := failures()
		server.Kill()
		meanwhile()
		r.await("a failed command", func() bool { return failures() > before })
		server.Start()
		r.await("the server", func() bool { return r.admin.Ping(t.Context()).Err() == nil })
	}

	restart(func() { r.start(r.count) })
	r.add("after the start")
	r.tally.Await(t, "after the start")
	r.awaitPending(0)

	restart(func() {})
	r.addPending("dead", forever, "taken over") // which needs the scripts that the restart has dropped
	r.add("new")
	r.tally.Await(t, "taken over", "new")
}

func TestAFullServerIsDrained(t *testing.T) {
	t.Parallel()
	r := newRig(t, testserver.StartRedis(t, testserver.Options{}))
	r.useDeadLetters()
	r.createGroup()
	r.takeOverAfter = briefly
	r.addPending("dead", forever, "taken over")
	poison := r.add("poison", "new")[0]
	r.do("config", "set", "maxmemory", 1)
	r.start(func(ctx context.Context, entry redis.XMessage) error {
		if entry.ID == poison {
			return mq.Permanent(errors.New("no funds"))
		}
		return r.count(ctx, entry)
	})
	r.tally.Await(t, "taken over", "new")
	r.awaitLog("OOM")
	r.awaitHeartbeat(r.awaitPending(1)[0])
	r.do("config", "set", "maxmemory", 0)
	r.awaitPending(0)
	if letter := r.onlyLetter(); letter["Dedup-Entry"] != poison {
		t.Errorf("the letter is %v", letter)
	}
}

func TestAFailoverThatDropsAHeldEntry(t *testing.T) {
	t.Parallel()
	primary := testserver.StartRedis(t, testserver.Options{})
	replica := testserver.StartRedis(t, testserver.Options{Config: []string{"replicaof " + strings.Replace(primary.Addr, ":", " ", 1)}})
	r := newRig(t, primary)
	var serving atomic.Pointer[testserver.Redis]
	serving.Store(primary)
	r.connect(redis.Options{Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, serving.Load().Addr)
	}})
	r.config.DeadLetter = dedupredis.DeadLetterTo(r.client, r.stream+".dead")
	r.createGroup()
	r.add("replicated")
	r.await("the replica", func() bool { return replica.Admin.XLen(t.Context(), r.stream).Val() == 1 })
	replica.Do("replicaof", "no", "one")
	dropped := r.add("dropped")[0]
	stop := r.start(r.stall)
	r.tally.Await(t, "replicated", "dropped")

	serving.Store(replica)
	primary.Kill()
	r.admin = replica.Admin
	r.add("new")
	r.tally.Await(t, "new", "replicated", "dropped") // the new primary has delivered one of them again
	stop()
	r.wantTrimmedLetter(dropped, "dropped")
	if rows := r.pending(); len(rows) != 2 || min(rows[0].Idle, rows[1].Idle) < forever {
		t.Errorf("the other two were not handed back: %+v", rows)
	}
}

func TestTheClientsTimeoutsDoNotAddUpAtAStop(t *testing.T) {
	t.Parallel()
	r := newRig(t, testserver.StartRedis(t, testserver.Options{}))
	proxy := testserver.NewProxy(t, r.addr)
	r.connect(redis.Options{Addr: proxy.Addr, ReadTimeout: 2 * time.Second, MaxRetries: -1})
	r.config.Prefetch = 1 // so that no read is under way, which would have a timeout of its own
	r.add("held")
	stop := r.start(r.stall)
	r.tally.Await(t, "held")
	proxy.FilterRequests(func(*testserver.Conn, []byte) []byte { return nil })
	stop()
	if _, last, _ := strings.Cut(r.log.String(), "could not leave"); !strings.Contains(last, "has not answered in time") {
		t.Error("the last command has waited for the client's timeout again")
	}
}

func TestASilentServerDoesNotHoldUpAStop(t *testing.T) {
	t.Parallel()
	r := newRig(t, testserver.StartRedis(t, testserver.Options{}))
	proxy := testserver.NewProxy(t, r.addr)
	r.connect(redis.Options{Addr: proxy.Addr, ReadTimeout: -1}) // so only the adapter can give up
	r.takeOverAfter = briefly
	r.add("done", "held")
	var silent, heartbeatSent atomic.Bool
	stop := r.start(func(ctx context.Context, entry redis.XMessage) error {
		if entry.Values["body"] == "held" {
			return r.stall(ctx, entry)
		}
		_ = r.count(ctx, entry)
		for !silent.Load() && r.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	r.tally.Await(t, "done", "held")
	held := r.pending()[1].ID
	proxy.FilterRequests(func(_ *testserver.Conn, chunk []byte) []byte {
		if heartbeatSent.Load() || bytes.Contains(chunk, []byte(held)) {
			heartbeatSent.Store(true)
			return nil
		}
		return chunk
	})
	r.await("a heartbeat that gets no reply", heartbeatSent.Load)
	silent.Store(true)
	stop() // fails the test if Consume does not return
	r.awaitLog("was not settled")
	r.awaitPending(2)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := dedupredis.DeadLetterTo(r.client, "dead")(ctx, redis.XMessage{}, mq.Failure{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("DeadLetterTo = %v", err)
	}
}

// An old primary that returns as a replica has no data until it has synced, and it answers all the same.
func TestAReplicaThatHasNotSyncedDoesNotEndConsume(t *testing.T) {
	t.Parallel()
	primary := testserver.StartRedis(t, testserver.Options{})
	unsynced := testserver.StartRedis(t, testserver.Options{Config: []string{"replicaof " + strings.Replace(testnet.DeadAddr(t), ":", " ", 1)}})
	r := newRig(t, primary)
	toPrimary, toReplica := testserver.NewProxy(t, primary.Addr), testserver.NewProxy(t, unsynced.Addr)
	var serving atomic.Pointer[testserver.Proxy]
	serveFrom := func(next, old *testserver.Proxy) {
		serving.Store(next)
		next.FilterRequests(nil)
		old.FilterRequests(func(conn *testserver.Conn, _ []byte) []byte {
			conn.Cut()
			return nil
		})
	}
	serveFrom(toPrimary, toReplica)
	r.connect(redis.Options{Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, serving.Load().Addr)
	}})
	r.takeOverAfter = briefly
	r.add("before")
	r.start(r.stall)
	r.tally.Await(t, "before")

	serveFrom(toReplica, toPrimary)
	r.await("a refused heartbeat", func() bool {
		return regexp.MustCompile(`heartbeat failed.*(READONLY|NOGROUP)`).MatchString(r.log.String())
	})
	serveFrom(toPrimary, toReplica)
	r.add("after")
	r.tally.Await(t, "after")
}
