package inbox_test

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/integration/testserver"
)

// A till is an inbox on any database, for calls whose keys come back with another request.
type till[Tx any] struct {
	*inbox.Inbox[Tx]
	admin *sql.DB
	// plant is a format that inserts a mark from its hash, fingerprint and result.
	plant string
	// literal is a format that writes bytes in SQL.
	literal string
	inTx    func(ctx context.Context, work func(Tx) error) error
}

func sqlTill(box *inbox.Inbox[*sql.Tx], db *sql.DB) till[*sql.Tx] {
	return till[*sql.Tx]{Inbox: box, admin: db, plant: postgresPlant, literal: postgresLiteral, inTx: func(ctx context.Context, work func(*sql.Tx) error) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		if err := work(tx); err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	}}
}

const (
	postgresPlant   = `INSERT INTO dedup_inbox (key_hash, fingerprint, result) VALUES ('\x%x', '\x%x', '\x%x')`
	postgresLiteral = `'\x%s'`
)

// request runs work as a call with that key and body, on a Guard that has forgotten all earlier calls.
func request(t *testing.T, key, body string, work func(context.Context) error) error {
	return errOf(deduptest.New(t).Guard.Once(t.Context(), key, work, dedup.Fingerprint([]byte(body)), dedup.Resumable()))
}

func stepKey(ctx context.Context, t *testing.T, name string) string {
	key, err := dedup.StepKey(ctx, name)
	must(t, err)
	return key
}

// A marker is one of the inbox's ways to mark a key. It reports whether it was the first to.
type marker func(ctx context.Context, key string) (first bool, err error)

func (s till[Tx]) do(ctx context.Context, key string, opts ...dedup.CallOption) (first bool, err error) {
	r, err := inbox.Do(ctx, s.Inbox, key, func(context.Context, Tx) (int, error) { return 7, nil }, opts...)
	if err == nil && r.Value != 7 || err != nil && r != (dedup.Result[int]{}) {
		return false, fmt.Errorf("Do = %+v, %s", r, fmt.Sprint(err))
	}
	return r.Ran, err
}

func (s till[Tx]) markers() map[string]marker {
	return map[string]marker{
		"Do": func(ctx context.Context, key string) (bool, error) { return s.do(ctx, key) },
		"Once": func(ctx context.Context, key string) (bool, error) {
			return s.Once(ctx, key, func(context.Context) error { return nil })
		},
		"Claim": func(ctx context.Context, key string) (first bool, err error) {
			err = s.inTx(ctx, func(tx Tx) (err error) {
				first, err = s.Claim(ctx, tx, key)
				return err
			})
			return first, err
		},
		"OnceBatch": func(ctx context.Context, key string) (bool, error) {
			b, err := s.OnceBatch(ctx, []string{"shared", key}, func(context.Context, dedup.Batch) error { return nil })
			return slices.Contains(b.First, 1), err
		},
		"ClaimBatch": func(ctx context.Context, key string) (bool, error) {
			var first []int
			err := s.inTx(ctx, func(tx Tx) (err error) {
				first, err = s.ClaimBatch(ctx, tx, []string{"shared", key})
				return err
			})
			return slices.Contains(first, 1), err
		},
	}
}

// wantAnswers sends the bodies 100, 99900 and 100 again under one key, and checks what mark says to each.
func wantAnswers(t *testing.T, mark func(context.Context) (first bool, err error), want ...string) {
	t.Helper()
	var got []string
	for _, body := range []string{"100", "99900", "100"} {
		var first bool
		err := request(t, t.Name(), body, func(ctx context.Context) (err error) {
			first, err = mark(ctx)
			return err
		})
		switch {
		case errors.Is(err, dedup.ErrMismatch) && !errors.Is(err, dedup.ErrUnavailable) && !first:
			got = append(got, "mismatch")
		case err != nil:
			got = append(got, err.Error())
		case first:
			got = append(got, "first")
		default:
			got = append(got, "duplicate")
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("the answers are %q, want %q", got, want)
	}
}

func wantBound(t *testing.T, mark func(context.Context) (bool, error)) {
	t.Helper()
	wantAnswers(t, mark, "first", "mismatch", "duplicate")
}

func wantUnbound(t *testing.T, mark func(context.Context) (bool, error)) {
	t.Helper()
	wantAnswers(t, mark, "first", "duplicate", "duplicate")
}

func TestBindingsOnPostgres(t *testing.T) {
	ctx := t.Context()
	pool, proxy := connect(t)
	db := dbAt(t, testserver.PostgresAt(proxy.Addr))
	viaSQL := sqlTill(inbox.SQL(db), db)
	must(t, viaSQL.CreateTable(ctx))
	t.Run("sql", viaSQL.bindings)

	must(t, errOf(pool.Exec(ctx, `TRUNCATE dedup_inbox`)))
	t.Run("pgx", till[pgx.Tx]{inbox.Pgx(pool), db, postgresPlant, postgresLiteral, func(ctx context.Context, work func(pgx.Tx) error) error {
		return pgx.BeginFunc(ctx, pool, work)
	}}.bindings)

	t.Run("a mark that is purged before its binding is read is no duplicate", func(t *testing.T) {
		once := func(ctx context.Context) (bool, error) {
			return viaSQL.markers()["Once"](ctx, stepKey(ctx, t, "order"))
		}
		must(t, request(t, "purged", "100", func(ctx context.Context) error { return errOf(once(ctx)) }))
		// A trigger on the statement fires after the claim has met the mark.
		must(t, errOf(pool.Exec(ctx, `CREATE SEQUENCE claims;
			CREATE FUNCTION purge() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
				IF nextval('claims') = 1 THEN PERFORM pg_advisory_xact_lock(1); END IF; RETURN NULL; END $$;
			CREATE TRIGGER purge AFTER INSERT ON dedup_inbox EXECUTE FUNCTION purge()`)))
		purge, err := pool.Begin(ctx)
		must(t, err)
		must(t, errOf(purge.Exec(ctx, `SELECT pg_advisory_xact_lock(1)`)))
		var ran atomic.Bool
		answered := make(chan error)
		go func() {
			answered <- request(t, "purged", "99900", func(ctx context.Context) error {
				first, err := once(ctx)
				ran.Store(first)
				return err
			})
		}()
		testserver.Eventually(t, "the claim to wait", func() error {
			return pool.QueryRow(ctx, `SELECT FROM pg_locks WHERE NOT granted`).Scan()
		})
		must(t, errOf(purge.Exec(ctx, `DELETE FROM dedup_inbox`)))
		must(t, purge.Commit(ctx))
		if err := <-answered; err != nil || !ran.Load() {
			t.Errorf("Once = %v, %v", ran.Load(), err)
		}
	})

	for name, setup := range map[string]string{
		"a table of the first release": firstSchema + `GRANT ALL ON dedup_inbox TO app`,
		"a user who reads only hashes": inbox.Schema() + `GRANT SELECT (key_hash), INSERT ON dedup_inbox TO app`,
		"a user who adds only hashes":  inbox.Schema() + `GRANT SELECT, INSERT (key_hash) ON dedup_inbox TO app`,
	} {
		must(t, errOf(pool.Exec(ctx, `DROP TABLE dedup_inbox; DROP ROLE IF EXISTS app; CREATE ROLE app;`+setup)))
		app := dbAt(t, testserver.PostgresAt(proxy.Addr)+"?role=app")
		markers := sqlTill(inbox.SQL(app), app).markers()
		delete(markers, "Do")
		for method, mark := range markers {
			t.Run(name+" serves "+method, func(t *testing.T) {
				wantUnbound(t, func(ctx context.Context) (bool, error) { return mark(ctx, stepKey(ctx, t, "order")) })
			})
		}
	}
}

func (s mysqlShop) bindings(t *testing.T) {
	till := sqlTill(s.Inbox, s.db)
	till.admin = mysqlAt(t, testserver.MySQLDSN(s.proxy.Addr))
	till.plant = `INSERT INTO dedup_inbox VALUES (x'%x', UTC_TIMESTAMP(), REPEAT('i', 16), x'%x', x'%x')`
	till.literal = `x'%s'`
	till.bindings(t)

	t.Run("a claim sees a binding that is newer than its snapshot", func(t *testing.T) {
		err := request(t, "snapshot", "99900", func(ctx context.Context) error {
			return till.inTx(ctx, func(tx *sql.Tx) error {
				must(t, tx.QueryRow(`SELECT count(*) FROM orders`).Scan(new(int)))
				must(t, request(t, "snapshot", "100", func(ctx context.Context) error { return errOf(till.do(ctx, stepKey(ctx, t, "order"))) }))
				return errOf(s.Claim(ctx, tx, stepKey(ctx, t, "order")))
			})
		})
		wantError(t, err, dedup.ErrMismatch, "")
	})
}

func (s till[Tx]) bindings(t *testing.T) {
	for method, mark := range s.markers() {
		t.Run(method+" binds a step's key", func(t *testing.T) {
			wantBound(t, func(ctx context.Context) (bool, error) { return mark(ctx, stepKey(ctx, t, "order")) })
		})
		t.Run(method+" binds no other key", func(t *testing.T) {
			wantUnbound(t, func(ctx context.Context) (bool, error) {
				stepKey(ctx, t, "order")
				return mark(ctx, "order 42 of "+method)
			})
		})
		t.Run(method+" accepts a mark of a release without bindings", func(t *testing.T) {
			must(t, request(t, t.Name(), "100", func(ctx context.Context) error {
				hash := sha256.Sum256([]byte(stepKey(ctx, t, "order")))
				return errOf(s.admin.Exec(fmt.Sprintf(s.plant, hash, "", "\x017")))
			}))
			wantAnswers(t, func(ctx context.Context) (bool, error) { return mark(ctx, stepKey(ctx, t, "order")) }, "duplicate", "duplicate", "duplicate")
		})
	}
	t.Run("the key of a Step", func(t *testing.T) {
		wantBound(t, func(ctx context.Context) (bool, error) {
			return dedup.Step(ctx, "order", func(ctx context.Context, step dedup.StepInfo) (bool, error) { return s.do(ctx, step.Key) })
		})
	})
	for name, build := range map[string]func(string) string{
		"a prefix":  func(key string) string { return "order:" + key },
		"a suffix":  func(key string) string { return key + "/1" },
		"dedup.Key": func(key string) string { return dedup.Key("order", key, "1") },
	} {
		t.Run("a step's key with "+name, func(t *testing.T) {
			wantBound(t, func(ctx context.Context) (bool, error) { return s.do(ctx, build(stepKey(ctx, t, "order"))) })
		})
	}
	t.Run("a Fingerprint of its own counts too", func(t *testing.T) {
		with := func(own string) func(context.Context) (bool, error) {
			return func(ctx context.Context) (bool, error) {
				return s.do(ctx, stepKey(ctx, t, "order"), dedup.Fingerprint([]byte(own)))
			}
		}
		wantBound(t, with("tea"))
		wantAnswers(t, with("coffee"), "mismatch", "mismatch", "mismatch")
		wantAnswers(t, with(""), "mismatch", "mismatch", "mismatch")
	})
	t.Run("outside its call, a step's key is like any other", func(t *testing.T) {
		var key string
		must(t, request(t, t.Name(), "100", func(ctx context.Context) error {
			key = stepKey(ctx, t, "order")
			return errOf(s.do(ctx, key))
		}))
		if first, err := s.do(t.Context(), key); first || err != nil {
			t.Errorf("Do = %v, %v", first, err)
		}
	})
	t.Run("a batch with another request's key marks nothing", func(t *testing.T) {
		must(t, request(t, t.Name(), "100", func(ctx context.Context) error { return errOf(s.do(ctx, stepKey(ctx, t, "order"))) }))
		must(t, request(t, t.Name(), "99900", func(ctx context.Context) error {
			keys := []string{stepKey(ctx, t, "new"), stepKey(ctx, t, "order")}
			b, err := s.OnceBatch(ctx, keys, func(context.Context, dedup.Batch) error { return errors.New("it ran") })
			for _, err := range append(b.Errs, err) {
				wantError(t, err, dedup.ErrMismatch, "")
			}
			if first, err := s.do(ctx, keys[0]); !first {
				t.Errorf("Do = %v, %v", first, err)
			}
			return nil
		}))
	})
	s.nestedBindings(t)

	// These rows are part of the stored format. Never change them to make a test pass.
	t.Run("the format", func(t *testing.T) {
		const binding = "86681759cb360da84a79daba982dd0ae" // of the body 100
		for own, want := range map[string]string{"": "00000000000000000000000000000000" + binding, "body": "230d8358dc8e8890b4c58deeb62912ee" + binding} {
			must(t, request(t, "format "+own, "100", func(ctx context.Context) error {
				key := stepKey(ctx, t, "order")
				must(t, errOf(s.do(ctx, key, dedup.Fingerprint([]byte(own)))))
				hash := fmt.Sprintf("%x", sha256.Sum256([]byte(key)))
				return s.admin.QueryRow(fmt.Sprintf(`SELECT 1 FROM dedup_inbox WHERE key_hash = `+s.literal+` AND fingerprint = `+s.literal, hash, want)).Scan(new(int))
			}))
		}
	})
}

func (s till[Tx]) nestedBindings(t *testing.T) {
	errUndo := errors.New("the outer work fails")
	// Each of these runs work that then fails, so only the marks inside it stay.
	inDo := func(ctx context.Context, key string, work func(context.Context), opts ...dedup.CallOption) error {
		return errOf(inbox.Do(ctx, s.Inbox, key, func(ctx context.Context, _ Tx) (int, error) {
			work(ctx)
			return 0, errUndo
		}, opts...))
	}
	inBatch := func(ctx context.Context, key string, work func(context.Context)) error {
		return errOf(s.OnceBatch(ctx, []string{key}, func(ctx context.Context, _ dedup.Batch) error {
			work(ctx)
			return errUndo
		}))
	}
	inGuard := func(ctx context.Context, key string, work func(context.Context)) error {
		return errOf(deduptest.New(t).Guard.Once(ctx, key, func(ctx context.Context) error {
			work(ctx)
			return errUndo
		}))
	}
	for name, nest := range map[string]func(context.Context, string, func(context.Context)) error{
		"an inbox": func(ctx context.Context, key string, work func(context.Context)) error { return inDo(ctx, key, work) },
		"a batch":  inBatch,
		"a Guard":  inGuard,
	} {
		// inside runs Do within the nested call.
		inside := func(ctx context.Context, outerKey string, innerKey func(context.Context) string) (first bool, err error) {
			outerErr := nest(ctx, outerKey, func(ctx context.Context) { first, err = s.do(ctx, innerKey(ctx)) })
			if !errors.Is(outerErr, errUndo) {
				return false, fmt.Errorf("the outer call gave %s", fmt.Sprint(outerErr))
			}
			return first, err
		}
		t.Run("the outer call's step key inside "+name, func(t *testing.T) {
			wantBound(t, func(ctx context.Context) (bool, error) {
				key := stepKey(ctx, t, "order")
				return inside(ctx, t.Name(), func(context.Context) string { return key })
			})
		})
		if name == "a batch" {
			continue // which has no step keys of its own
		}
		ownStep := func(ctx context.Context) string { return stepKey(ctx, t, "line") }
		t.Run("a step key of "+name+" under a step key", func(t *testing.T) {
			wantBound(t, func(ctx context.Context) (bool, error) { return inside(ctx, stepKey(ctx, t, "order"), ownStep) })
		})
		t.Run("a step key of "+name+" under a shared key", func(t *testing.T) {
			wantUnbound(t, func(ctx context.Context) (bool, error) { return inside(ctx, t.Name(), ownStep) })
		})
	}
	t.Run("a step key of an inbox with a Fingerprint", func(t *testing.T) {
		for _, attempt := range []struct {
			body string
			want error
		}{{"100", nil}, {"99900", dedup.ErrMismatch}, {"100", nil}} {
			err := inDo(t.Context(), t.Name(), func(ctx context.Context) {
				if _, err := s.do(ctx, stepKey(ctx, t, "line")); !errors.Is(err, attempt.want) {
					t.Errorf("for %s, Do gave %v, want %v", attempt.body, err, attempt.want)
				}
			}, dedup.Fingerprint([]byte(attempt.body)))
			wantError(t, err, errUndo, "")
		}
	})
}
