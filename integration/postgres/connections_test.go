package postgres_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/postgres"
	"github.com/dedup/dedup/integration/batchtest"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

const poolSize = 4

// A balancedServer is behind a load balancer that passes on no request to cancel. It hangs up on the
// server when a client says goodbye, which spares the tests the 15 s for which pgx would wait.
type balancedServer struct {
	*testing.T
	admin *pgxpool.Pool
	url   string // of the user app, through the balancer
}

func startBalanced(t *testing.T) *balancedServer {
	addr := testserver.StartPostgres(t, testserver.Options{Config: []string{"autovacuum=off"}}).Addr
	proxy := testserver.NewProxy(t, addr)
	cancelCode, terminate := []byte{0x04, 0xd2, 0x16, 0x2e}, []byte{'X', 0, 0, 0, 4}
	proxy.FilterRequests(func(c *testserver.Conn, request []byte) []byte {
		if bytes.Index(request, cancelCode) == 4 || bytes.Equal(request, terminate) {
			c.Cut()
			return nil
		}
		return request
	})
	s := &balancedServer{t, connect(t, testserver.PostgresAt(addr)+"?synchronous_commit=local"), patient("postgres://app:secret@" + proxy.Addr + "/postgres?sslmode=disable")}
	s.exec(`CREATE USER app PASSWORD 'secret'; GRANT CREATE ON SCHEMA public TO app`)
	return s
}

func (s *balancedServer) exec(statements string) {
	s.Helper()
	must(s.T, errOf(s.admin.Exec(s.Context(), statements)))
}

// sessions counts those of app that meet a condition.
func (s *balancedServer) sessions(condition string) (count int) {
	must(s.T, s.admin.QueryRow(s.Context(), `SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND `+condition).Scan(&count))
	return count
}

func (s *balancedServer) awaitSessions(condition string, want int) {
	s.Helper()
	testserver.Eventually(s.T, fmt.Sprint(want, " sessions with ", condition), func() error { return batchtest.Want(s.sessions(condition) == want) })
}

// setStandby names the standby that commits wait for.
func (s *balancedServer) setStandby(name string) {
	s.exec(`ALTER SYSTEM SET synchronous_standby_names = '` + name + `'`)
	s.exec(`SELECT pg_reload_conf()`)
}

// begin runs statements in a transaction, which stays open until end is called.
func (s *balancedServer) begin(statements string) (end func()) {
	tx, err := s.admin.Begin(s.Context())
	must(s.T, err)
	end = func() { _ = tx.Rollback(context.Background()) }
	s.Cleanup(end)
	must(s.T, errOf(tx.Exec(s.Context(), statements)))
	return end
}

// hangCommits has each commit that has added a row wait for a lock, where no timeout ends that, as if for a disk.
func (s *balancedServer) hangCommits() (end func()) {
	s.exec(`CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
		CREATE CONSTRAINT TRIGGER hang AFTER INSERT ON dedup_records INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hang()`)
	return s.begin(`SELECT pg_advisory_xact_lock(1)`)
}

const isStuck = `(wait_event_type = 'Lock' OR wait_event = 'SyncRep')`

// create is a call that the store gives up on after half a second, which is the least that it allows a batch.
func create(ctx context.Context, store backend.Store, key string) error {
	ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	return errOf(store.Create(ctx, key, []byte("v"), time.Hour))
}

// keepCalling makes calls that soon give up, until stop is called.
func keepCalling(ctx context.Context, store backend.Store, key func() string) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for ctx.Err() == nil {
			_ = create(ctx, store, key())
			time.Sleep(10 * time.Millisecond)
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}

func TestAbandonedSessionsCountAgainstThePool(t *testing.T) {
	t.Parallel()
	own := func(params string) func(*balancedServer) backend.Store {
		return func(s *balancedServer) backend.Store {
			return storetest.OpenStore(s.T, fmt.Sprint(s.url, "&pool_max_conns=", poolSize, params))
		}
	}
	borrowed := func(s *balancedServer) backend.Store {
		store := postgres.New(connect(s.T, fmt.Sprint(s.url, "&pool_max_conns=", poolSize)), postgres.Options{})
		s.Cleanup(func() { must(s.T, store.Close()) })
		return store
	}
	loseStandby := func(s *balancedServer) func() {
		s.setStandby("absent")
		return func() { s.setStandby("") }
	}
	for name, c := range map[string]struct {
		open  func(*balancedServer) backend.Store
		stall func(*balancedServer) (end func())
	}{
		"the standby is away":                  {own(""), loseStandby},
		"a commit hangs on a borrowed pool":    {borrowed, (*balancedServer).hangCommits},
		"a commit hangs on a pool kept full":   {own("&pool_min_conns=4&pool_health_check_period=50ms"), (*balancedServer).hangCommits},
		"the table is locked for new sessions": {own("&pool_max_conn_lifetime=1ms"), func(s *balancedServer) func() { return s.begin(`LOCK dedup_records`) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startBalanced(t)
			store := c.open(s)
			must(t, errOf(store.Get(t.Context(), "k")))
			end := c.stall(s)
			stop := keepCalling(t.Context(), store, rand.Text)
			defer stop()
			s.awaitSessions(isStuck, poolSize-1)
			// In this time the store gives up on each of those twice over. A session that is
			// closing may be seen beside its successor, so only an excess that lasts is one.
			excess := 0
			for range 50 {
				time.Sleep(50 * time.Millisecond)
				if stuck := s.sessions(isStuck); stuck >= poolSize {
					t.Fatalf("%d sessions of a pool of %d are stuck, and one must be left to ask about them", stuck, poolSize)
				}
				if s.sessions(`true`) > poolSize {
					excess++
				}
			}
			if excess > 10 {
				t.Errorf("the store had more than %d sessions in %d of 50 samples", poolSize, excess)
			}
			stop()
			end()
			testserver.Eventually(t, "the store to go on", func() error { return create(t.Context(), store, rand.Text()) })
		})
	}
}

// Retries on the row would otherwise come to have all of the pool, for as long as the row is locked.
func TestTheServerEndsAnAbandonedWaitForARow(t *testing.T) {
	t.Parallel()
	s := startBalanced(t)
	store := storetest.OpenStore(t, s.url)
	s.begin(`INSERT INTO dedup_records VALUES ('locked', 'v', 'infinity')`)
	stop := keepCalling(t.Context(), store, func() string { return "locked" })
	defer stop()
	testserver.Eventually(t, "a call to wait", func() error { return batchtest.Want(s.sessions(isStuck) > 0) })
	stop()
	s.awaitSessions(isStuck, 0)
}

// The pool asks for more connections than the role may have, and some of its sessions are stuck for good.
func TestCallsGoOnAtARolesConnectionLimit(t *testing.T) {
	t.Parallel()
	s := startBalanced(t)
	store := storetest.OpenStore(t, fmt.Sprint(s.url, "&pool_max_conns=", poolSize))
	s.exec(`CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
		CREATE TRIGGER hang AFTER INSERT ON dedup_records FOR EACH ROW WHEN (new.key LIKE 'stuck%') EXECUTE FUNCTION hang()`)
	s.begin(`SELECT pg_advisory_xact_lock(1)`)
	for stuck := 1; stuck <= poolSize-2; stuck++ {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		_, err := store.Create(ctx, fmt.Sprint("stuck", stuck), []byte("v"), time.Hour)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("Create = %v", err)
		}
	}
	// One slot is left, and one connection. So each check of the abandoned sessions is refused, or takes that one.
	s.exec(fmt.Sprint(`ALTER USER app CONNECTION LIMIT `, poolSize-1))
	g := storetest.New(t, store, dedup.WithTimeout(time.Minute))
	var ran atomic.Int32
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for range 25 {
				_, err := g.Once(t.Context(), rand.Text(), func(context.Context) error {
					ran.Add(1)
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if stuck := s.sessions(isStuck); ran.Load() != 400 || stuck != poolSize-2 {
		t.Errorf("%d of 400 calls ran, beside %d stuck sessions", ran.Load(), stuck)
	}
}

// A server that has restarted gives out its process ids again, also to processes of its own that never end.
func TestAProcessOfTheServerIsNotTakenForAnAbandonedSession(t *testing.T) {
	t.Parallel()
	addr := testserver.StartPostgres(t, testserver.Options{}).Addr
	admin := connect(t, testserver.PostgresAt(addr))
	var pid uint32
	testserver.Eventually(t, "the launcher to start", func() error {
		return admin.QueryRow(t.Context(), `SELECT pid FROM pg_stat_activity
			WHERE backend_type = 'logical replication launcher' AND usename = session_user`).Scan(&pid)
	})
	proxy := testserver.NewProxy(t, addr)
	keyData := []byte{'K', 0, 0, 0, 12} // the message that tells a client its process id
	var cutsNext atomic.Bool
	proxy.FilterReplies(func(c *testserver.Conn, reply []byte) []byte {
		if _, id, found := bytes.Cut(reply, keyData); found {
			binary.BigEndian.PutUint32(id, pid)
		}
		if cutsNext.Swap(false) {
			c.Cut()
			return nil
		}
		return reply
	})
	store := storetest.OpenStore(t, patient(testserver.PostgresAt(proxy.Addr)+"?sslmode=disable&pool_max_conns=1"))
	testserver.Eventually(t, "a call to lose its connection", func() error {
		cutsNext.Store(true)
		return batchtest.Want(errOf(store.Get(t.Context(), "k")) != nil)
	})
	cutsNext.Store(false)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	must(t, errOf(store.Get(ctx, "k")))
}
