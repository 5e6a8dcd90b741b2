package doctest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"go/parser"
	"go/token"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/storetest"
)

const (
	root   = "../.."
	module = "github.com/dedup/dedup"
)

var must = storetest.Must

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

// pagesUnder returns the pages in a folder of the checkout, at any depth.
func pagesUnder(t *testing.T, folder string) (found []string) {
	must(t, filepath.WalkDir(filepath.Join(root, folder), func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".md" {
			found = append(found, path)
		}
		return err
	}))
	if len(found) == 0 {
		t.Fatalf("found no pages under %s", folder)
	}
	return found
}

func pages(t *testing.T) []string {
	return append(pagesUnder(t, "docs"), root+"/README.md", root+"/CHANGELOG.md", root+"/CONTRIBUTING.md", root+"/SECURITY.md")
}

// An outsider is the folder of a user's module, which requires this checkout.
type outsider string

func newOutsider(t *testing.T, goMod string) outsider {
	o := outsider(t.TempDir())
	checkout, err := filepath.Abs(root)
	must(t, err)
	o.write(t, "go.mod", goMod)
	o.write(t, "go.sum", read(t, root+"/go.sum"))
	o.run(t, "mod", "edit", "-module=outsider", "-require="+module+"@v0.0.0", "-replace="+module+"="+checkout)
	return o
}

func (o outsider) write(t *testing.T, name, text string) {
	path := filepath.Join(string(o), name)
	must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)))
}

// run runs the go command, and returns its output.
func (o outsider) run(t *testing.T, args ...string) io.Reader {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = string(o), append(os.Environ(), "GOWORK=off"), &stdout, &stderr
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return &stdout
}

func TestSnippetsCompile(t *testing.T) {
	// These show that the check can fail, and for the right reason.
	wrong := map[string]string{
		"guard.Acquire(ctx, 7)\n":                          "cannot use 7",
		"storetest.Must(nil, nil)\n":                       "undefined: storetest",
		`import _ "` + module + `/internal/record"`:        "use of internal package",
		`import _ "` + module + `/integration/testserver"`: "integration/testserver",
	}
	pageOf := map[string]string{}
	var testedElsewhere string
	for _, file := range []string{"integration/frameworks/docs_test.go", "integration/inbox/libraries_test.go", "integration/tablequeue/tablequeue.go"} {
		testedElsewhere += read(t, root+"/"+file)
	}
	for _, page := range pages(t) {
		for _, block := range regexp.MustCompile("(?ms)^```go\n(.*?)^```").FindAllStringSubmatch(read(t, page), -1) {
			if !strings.Contains(testedElsewhere, block[1]) {
				pageOf[block[1]] = page
			}
		}
	}
	problems := compile(t, slices.AppendSeq(slices.Collect(maps.Keys(wrong)), maps.Keys(pageOf)))
	for snippet, want := range wrong {
		if !strings.Contains(problems[snippet], want) {
			t.Errorf("%s gave %q, want %q", snippet, problems[snippet], want)
		}
	}
	for snippet, page := range pageOf {
		if problems[snippet] != "" {
			t.Errorf("%s:\n%s%s", page, snippet, problems[snippet])
		}
	}
}

// compile makes each snippet a package of a module outside ours, and returns what is wrong with it.
func compile(t *testing.T, snippets []string) (problems map[string]string) {
	// With our requirements it needs no download, and shares the packages that are already compiled.
	// They are those of this module, which has the adapters for Connect, sarama and Watermill too.
	checkout, err := filepath.Abs(root)
	must(t, err)
	o := newOutsider(t, strings.ReplaceAll(read(t, "../go.mod"), "=> ../", "=> "+checkout+"/"))
	o.write(t, "go.sum", read(t, "../go.sum"))
	given := read(t, "testdata/given.go")
	problems, unseen := map[string]string{}, map[string]string{}
	for i, snippet := range snippets {
		source, err := asFile(given, snippet)
		if err != nil {
			problems[snippet] = err.Error()
			continue
		}
		o.write(t, fmt.Sprint("snippet", i, "/snippet.go"), source)
		unseen[fmt.Sprint("outsider/snippet", i)] = snippet
	}
	// Unlike go build, this goes on after a package with a forbidden import.
	listing := json.NewDecoder(o.run(t, "list", "-e", "-export", "-gcflags=-e", "-json=ImportPath,Export,Error,DepsErrors", "./..."))
	for listing.More() {
		var p struct {
			ImportPath, Export string
			Error              *struct{ Err string }
			DepsErrors         []*struct{ Err string }
		}
		must(t, listing.Decode(&p))
		snippet := unseen[p.ImportPath]
		delete(unseen, p.ImportPath)
		if p.Error != nil {
			p.DepsErrors = append(p.DepsErrors, p.Error)
		}
		if p.Export == "" && len(p.DepsErrors) == 0 {
			problems[snippet] = "it was not compiled"
		}
		for _, problem := range p.DepsErrors {
			for line := range strings.Lines(problem.Err) {
				// A snippet need not use what it declares.
				if !strings.HasPrefix(line, "# ") && !strings.Contains(line, "and not used") {
					problems[snippet] += line
				}
			}
		}
	}
	if len(unseen) > 0 {
		t.Fatalf("go list left out %q", unseen)
	}
	return problems
}

// asFile takes a program or declarations with their own imports, which stand alone,
// or else declarations or statements, which follow testdata/given.go.
func asFile(given, snippet string) (source string, err error) {
	for _, source = range []string{snippet, given + snippet, given + "func _() {\n" + snippet + "}", "package snippet\n" + snippet} {
		if _, err = parser.ParseFile(token.NewFileSet(), "snippet.go", source, 0); err == nil {
			return source, nil
		}
	}
	return "", fmt.Errorf("not Go: %w", err)
}
