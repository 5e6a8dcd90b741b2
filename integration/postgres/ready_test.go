package postgres_test

import (
	"errors"
	"testing"

	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func TestReadyTellsOfAReadOnlyServerAndOfAMissingStandby(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	url := testserver.PostgresAt(testserver.StartPostgres(t, testserver.Options{}).Addr)
	admin := connect(t, url)
	storefaults.StaysReady(t, patient(url))
	var left int
	must(t, admin.QueryRow(ctx, `SELECT count(*) FROM dedup_records`).Scan(&left))
	if left > 0 {
		t.Errorf("the probes have left %d rows", left)
	}

	g := storetest.Open(t, patient(url+"?timeout=2s"))
	alter := func(change string) {
		must(t, errOf(admin.Exec(ctx, `ALTER SYSTEM `+change)))
		must(t, errOf(admin.Exec(ctx, `SELECT pg_reload_conf()`)))
	}
	for setting, cause := range map[string]string{"default_transaction_read_only = on": "read", "synchronous_standby_names = '*'": ""} {
		alter("SET " + setting)
		testserver.Eventually(t, "the server to apply "+setting, func() error {
			if g.Ready(ctx) == nil {
				return errors.New("it is still ready")
			}
			return nil
		})
		storefaults.IsNotReady(t, g, cause)
		alter("RESET ALL")
		storefaults.BecomesReady(t, g)
	}
}
