package doctest

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/storetest"
)

const root = "../.."

var must = storetest.Must

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func pages(t *testing.T) []string {
	docs, err := filepath.Glob(root + "/docs/*.md")
	if err != nil || len(docs) == 0 {
		t.Fatalf("found no docs: %v", err)
	}
	return append(docs, root+"/README.md")
}

func TestSnippetsCompile(t *testing.T) {
	c := newCompiler(t)
	if c.check("guard.Acquire(ctx, 7)") == nil {
		t.Fatal("a wrong snippet passes")
	}
	inAnotherModule := read(t, root+"/examples/frameworks/docs_test.go")
	for _, page := range pages(t) {
		for _, block := range regexp.MustCompile("(?ms)^```go\n(.*?)^```").FindAllStringSubmatch(read(t, page), -1) {
			if err := c.check(block[1]); err != nil && !strings.Contains(inAnotherModule, block[1]) {
				t.Errorf("%s:\n%s%v", page, block[1], err)
			}
		}
	}
}

// A compiler checks the types of a snippet that follows testdata/given.go.
type compiler struct {
	files   *token.FileSet
	imports types.Importer
	given   string
}

func newCompiler(t *testing.T) compiler {
	listing, err := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}}={{.Export}}", root+"/...").Output()
	must(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(listing)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), "=")
		exports[path] = file
	}
	files := token.NewFileSet()
	open := func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) }
	return compiler{files, importer.ForCompiler(files, "gc", open), read(t, "testdata/given.go")}
}

// check takes a program, declarations or statements.
func (c compiler) check(snippet string) (err error) {
	for _, source := range []string{snippet, c.given + snippet, c.given + "func _() {\n" + snippet + "}"} {
		var file *ast.File
		if file, err = parser.ParseFile(c.files, "snippet.go", source, 0); err != nil {
			continue
		}
		config := types.Config{Importer: c.imports, Error: func(problem error) {
			// A snippet need not use what it declares.
			if !strings.Contains(problem.Error(), "and not used") {
				err = errors.Join(err, problem)
			}
		}}
		_, _ = config.Check("snippet", c.files, []*ast.File{file}, nil) // Error has had them all
		return err
	}
	return fmt.Errorf("not Go: %w", err)
}
