# Copy to .gitlab-ci.yml. It expects recipe.yaml at the root, and a checkout of optimize in vendor/optimize.
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are masked variables, and SIGNING_KEY is one of type File.
engine:
  image: python:3.11
  variables:
    GIT_SUBMODULE_STRATEGY: normal
  script:
    - pip install "./vendor/optimize[s3,sign]"
    - >-
      optimize run recipe.yaml --out release --sign "$SIGNING_KEY"
      --cache-dir s3://my-bucket/cache --baseline s3://my-bucket/production
      --junit gates.xml --summary summary.md
  artifacts:
    when: always
    paths: [release/, release.failed/, summary.md]
    reports:
      junit: gates.xml
