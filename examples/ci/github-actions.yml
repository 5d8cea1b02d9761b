# Copy to .github/workflows/. It expects recipe.yaml at the root, and a checkout of optimize in vendor/optimize.
name: engine
on: [pull_request]
jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true, submodules: true}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install "./vendor/optimize[s3]"
      - run: >-
          optimize run recipe.yaml --out release
          --cache-dir s3://my-bucket/cache --baseline s3://my-bucket/production
          --junit gates.xml --summary summary.md
      - if: always()
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: release
          path: |
            release*/
            gates.xml
