package examples_test

import (
	"os/exec"
	"strings"
	"testing"
)

// SQLite takes about as long to compile as all else that these examples import.
func TestTheExamplesForAFirstTryCompileWithoutSQLite(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", "./quickstart", "./shop", "./consumer").Output()
	if err != nil || !strings.Contains(string(out), "dedup/backend/memory") {
		t.Fatalf("go list printed %q, %v", out, err)
	}
	for pkg := range strings.FieldsSeq(string(out)) {
		if strings.Contains(pkg, "go-sqlite3") {
			t.Errorf("an example imports %s", pkg)
		}
	}
}
