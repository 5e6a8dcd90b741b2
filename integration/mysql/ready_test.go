package mysql_test

import (
	"slices"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/storefaults"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

func readyLeavesNoRow(s *site) {
	storefaults.StaysReady(s.T, s.url())
	s.await("the purge of the rows that the probes have ended", `SELECT count(*) = 0 FROM dedup_records`)
}

func TestReadyTellsOfAReadOnlyServerAndOfAMissingReplica(t *testing.T) {
	t.Parallel()
	s := startSite(t, slices.Concat(testserver.SemiSync, []string{"rpl-semi-sync-master-enabled=OFF"})...)
	g := storetest.New(t, s.open(), dedup.WithTimeout(2*time.Second))
	storefaults.BecomesReady(t, g)

	s.exec(`SET GLOBAL read_only = ON`)
	storefaults.IsNotReady(t, g, "read-only")
	s.exec(`SET GLOBAL read_only = OFF`)
	storefaults.BecomesReady(t, g)

	s.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON`) // and there is no replica
	storefaults.IsNotReady(t, g, "")
	s.stopWaiting()
	storefaults.BecomesReady(t, g)
}
